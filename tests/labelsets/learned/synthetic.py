"""Labels with structure that independent outputs miss."""

import itertools

import numpy as np
import torch

import conformal_torch as ct


def topic_rows(n, n_labels, seed, noise=0.04):
    """Each row is one of a few combinations with some labels flipped. Its logits see each label alone, in quarters."""
    topics = np.random.default_rng(n_labels).random((6, n_labels)) < min(0.35, 3 / n_labels)
    random = np.random.default_rng(seed)
    labels = topics[random.integers(len(topics), size=n)] ^ (random.random((n, n_labels)) < noise)
    rates = (topics.mean(axis=0) + noise) / (1 + 2 * noise)
    logits = np.log(rates / (1 - rates)) + 1.5 * (1.5 * (labels - 0.5) + random.normal(size=labels.shape))
    return torch.tensor(np.round(4 * logits) / 4).float(), torch.tensor(labels)


def fitted(n_labels, rows=300, train_rows=300, **options):
    logits, labels = topic_rows(rows, n_labels, 0)
    train = topic_rows(train_rows, n_labels, 1)[1]
    return ct.LearnedInteractionScore(**options).fit(preds=logits, target=labels, train_target=train)


def every_combination(n_labels):
    return torch.tensor(list(itertools.product([False, True], repeat=n_labels)))


def every_score(score, logits):
    """`[B, 2^c]`, by scoring each combination on its own."""
    combinations = every_combination(logits.shape[1])
    scores = score.score(logits.repeat_interleave(len(combinations), dim=0), combinations.repeat(len(logits), 1))
    return scores.reshape(len(logits), -1)
