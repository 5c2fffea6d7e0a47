"""The search's plain twin: it scores all 2^c combinations."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

import conformal_torch as ct

ALGORITHMS = ["auto", "ecp", "caecp", "pbecp"]


def all_combinations(labels):
    return (np.arange(2**labels)[:, None] >> np.arange(labels) & 1).astype(bool)


def formula(logits, combinations, phi, weight, mu):
    """The paper's equation 4 in plain floating point."""
    signed = np.where(combinations, -logits, logits)
    errors = 1 / (1 + np.exp(-signed))
    costs = (
        np.logaddexp(0, signed) if phi == "log" else phi(torch.tensor(errors)).numpy() if callable(phi) else errors**phi
    )
    y = combinations.astype(float)
    return costs.sum(axis=1) + weight * np.einsum("ki,ij,kj->k", y, np.triu(mu), y)


def as_sets(matrix):
    return [frozenset(np.flatnonzero(row).tolist()) for row in np.asarray(matrix)]


@dataclass
class Case:
    """One row, with the score of every combination, and a threshold that often equals one of them."""

    score: ct.Score
    mu: np.ndarray
    logits: np.ndarray
    combinations: np.ndarray
    scores: np.ndarray
    threshold: float

    @property
    def sets(self):
        return self.score.region(self.logits[None], self.threshold)

    @property
    def members(self):
        return self.combinations[self.scores <= self.threshold]


def random_mu(rng, labels, kind):
    values = {
        "binary": rng.random((labels, labels)) < rng.random(),
        "real": rng.exponential(size=(labels, labels)) * (rng.random((labels, labels)) < rng.random()),
        "huge": rng.choice([0, 0, 1, 1e7, 1e300], size=(labels, labels)),
    }[kind]
    upper = np.triu(values, 1) + np.diag(np.diag(values) * (rng.random(labels) < 0.3))
    return (upper + np.triu(upper, 1).T).astype(float)


def random_logits(rng, labels, kind):
    return {
        "sparse": rng.normal(-3, 3, labels),
        "likely": rng.normal(2, 2, labels),
        "untrained": rng.normal(0, 0.1, labels),
        "tied": rng.choice([-2.0, 0.0, 2.0], labels),
        "extreme": rng.choice([-np.inf, -1e30, -1e7, -1.0, 0.0, 1e-30, 2.0, 5e6, 1e300, np.inf], labels),
    }[kind]


@st.composite
def cases(draw, extreme=True, max_labels=9):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    labels = draw(st.integers(1, max_labels))
    phi = draw(st.sampled_from(["log", 2.0, 1.0, 0.5, 3.5, torch.expm1]))
    weight = draw(st.sampled_from([0.0, 0.25, 1.0, 2.0] + [1e200] * extreme))
    kind = draw(st.sampled_from(["trained", "binary", "real"] + ["huge"] * extreme))
    if kind == "trained":
        train = rng.random((rng.integers(1, 12), labels)) < 0.3
        score, mu = ct.InteractionScore(phi, weight).fit(target=train), (train.T @ train.astype(float) == 0) * 1.0
    else:
        mu = random_mu(rng, labels, kind)
        score = ct.InteractionScore(phi, weight, mu=mu)
    logits = random_logits(
        rng, labels, draw(st.sampled_from(["sparse", "likely", "untrained", "tied"] + ["extreme"] * extreme))
    )
    combinations = all_combinations(labels)
    scores = score.score(np.tile(logits, (len(combinations), 1)), combinations).numpy()
    tie = np.sort(scores)[int(len(scores) * rng.random() ** 2)]
    threshold = draw(st.sampled_from([tie, tie, tie, np.nextafter(tie, -np.inf), tie + 0.1, -1.0, np.inf]))
    return Case(score, mu, logits, combinations, scores, float(threshold))
