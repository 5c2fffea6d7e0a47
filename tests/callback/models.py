"""Small data sets, a linear model and a quiet Trainer, shared by the callback's tests."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import conformal_torch as ct

FEATURES, OUTPUTS = 4, 5
TRUE_WEIGHT = torch.tensor([[2.0, -2, 1, 0, 1], [1, -1, 0, 2, -1], [0, 0, 2, -1, 1], [1, -1, -1, 1, 0]])


def _features(n, generator):
    # Eighths, here and in the first weights, make an untrained model's outputs exact in any batch.
    return (torch.randn(n, FEATURES, generator=generator) * 8).round() / 8


def label_data(n, seed):
    """Rows of features, 0/1 labels of which the first two never occur together, and the row's number."""
    generator = torch.Generator().manual_seed(seed)
    x = _features(n, generator)
    y = torch.bernoulli((x @ TRUE_WEIGHT - 1).sigmoid(), generator=generator)
    y[:, 1] *= 1 - y[:, 0]
    return TensorDataset(x, y, torch.arange(n))


def regression_data(n, seed):
    """Rows of features, targets whose noise grows with the first feature, and the row's number."""
    generator = torch.Generator().manual_seed(seed)
    x = _features(n, generator)
    noise = torch.randn(n, OUTPUTS, generator=generator) * (0.3 + x[:, :1].abs())
    return TensorDataset(x, x @ TRUE_WEIGHT + noise, torch.arange(n))


DATA = {"labels": label_data, "regression": regression_data}


def loader(data, batch_size=64, **options):
    return DataLoader(data, batch_size=batch_size, **options)


def groups_of(x):
    return ["high" if value > 0 else "low" for value in x[:, 1].tolist()]


class Steps:
    """A linear model, for the LightningModule of either package. Its steps also return the keys in `returns`."""

    def __init__(self, task="labels", returns=("features",), dropout=0.0):
        super().__init__()
        self.task, self.returns = task, returns
        self.dropout, self.linear = nn.Dropout(dropout), nn.Linear(FEATURES, OUTPUTS)
        self.linear.weight.data, self.linear.bias.data = TRUE_WEIGHT.T.contiguous() * 0.75, torch.full((OUTPUTS,), -0.5)

    def forward(self, x):
        return self.linear(self.dropout(x))

    def loss(self, preds, y):
        return (nn.BCEWithLogitsLoss if self.task == "labels" else nn.MSELoss)()(preds, y)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y, index = batch
        optional = {"features": x, "groups": groups_of(x), "index": index}
        return {"preds": self(x), "target": y, **{key: optional[key] for key in self.returns}}

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Steps, pl.LightningModule):
    pass


QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, **options):
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    return pl.Trainer(callbacks=list(callbacks), **{**QUIET, "enable_checkpointing": saves, **options})


def outputs(model, data):
    """`preds`, `target` and `features` of a whole data set, as keyword arguments."""
    x, y, _ = data.tensors
    with torch.no_grad():
        return {"preds": model.linear(x), "target": y, "features": x}


def plain_score():
    return ct.InteractionScore(mu=torch.zeros(OUTPUTS, OUTPUTS))


def by_hand(score, model, data, **options):
    """The calibration that the callback should arrive at, made without it."""
    return ct.ConformalPredictor(score).calibrate(**outputs(model, data), **options)


def regions(predictor, model, data, **options):
    rows = outputs(model, data)
    return predictor.predict(rows["preds"], features=rows["features"], **options)


def coverage(predictor, model, data, **options):
    return float(regions(predictor, model, data, **options).contains(data.tensors[1]).double().mean())


def logged(trainer):
    return {key: float(value) for key, value in trainer.callback_metrics.items()}
