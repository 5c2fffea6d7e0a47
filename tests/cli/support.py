"""Small tables and a small model whose outputs are honest probabilities of the labels."""

import csv
import json
from dataclasses import dataclass

import numpy as np
import torch

LABELS = ["cat", "dog", "fish", "NA", "bird, small"]
WORDS = [f"w{number}" for number in range(40)]
WINDOW = 24


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def names_of(marks, names=LABELS):
    return [name for name, on in zip(names, marks, strict=True) if on]


def labelled_logits(rows, seed):
    random = np.random.default_rng(seed)
    logits = random.normal(-1, 2.5, (rows, len(LABELS)))
    return logits, random.random(logits.shape) < 1 / (1 + np.exp(-logits))


def logit_rows(logits, labels, prefix="logit_"):
    return [
        {
            "id": f"r{number}",
            "site": "north" if number % 3 else "south",
            "labels": ";".join(names_of(marks)),
            **{prefix + name: value for name, value in zip(LABELS, values, strict=True)},
        }
        for number, (values, marks) in enumerate(zip(logits.tolist(), labels, strict=True))
    ]


def regression(rows, seed):
    """Predictions, targets and features. The noise grows with the first feature."""
    random = np.random.default_rng(seed)
    features, preds = random.uniform(0.2, 2, (rows, 2)), random.normal(size=(rows, 2))
    noise = random.normal(size=(rows, 2)) @ [[1.0, 0.8], [0.0, 0.3]]
    return preds, preds + features[:, :1] * noise, features


def regression_rows(preds, target, features):
    columns = ["pred_heat", "pred_cool", "target_heat", "target_cool", "feature_a", "feature_b"]
    return [dict(zip(columns, row, strict=True)) for row in np.hstack([preds, target, features]).tolist()]


def save_model(folder, seed=0, labels=LABELS, problem_type="multi_label_classification"):
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(vocabulary)})
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=WINDOW,
        initializer_range=0.7,
        id2label=dict(enumerate(labels)),
        problem_type=problem_type,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def labelled_texts(model, tokenizer, rows, seed):
    """Rows for a file, and the logits and labels behind them."""
    random = np.random.default_rng(seed)
    texts = [" ".join(random.choice(WORDS, random.integers(1, 12))) for _ in range(rows)]
    with torch.no_grad():
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    labels = random.random(logits.shape) < logits.sigmoid().numpy()
    records = [{"id": f"{seed}.{row:04d}", "text": texts[row], "labels": names_of(labels[row])} for row in range(rows)]
    return records, logits, labels
