"""Training rows never calibrate, whatever the score and the augmentation, and rows with equal values do."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import Model, loader, regression_data, trainer

TRAIN, OTHER, FIT = (regression_data(200, seed) for seed in range(3))
JITTERED = TensorDataset(TRAIN.tensors[0] + 0.01, *TRAIN.tensors[1:])


def given_score():
    return ct.EllipsoidScore().fit(preds=FIT.tensors[1] * 0, target=FIT.tensors[1])


@pytest.mark.parametrize(
    ("score", "options"),
    [(lambda: ct.AutoScore("regression"), {}), (ct.EllipsoidScore, {"fit_loader": 1}), (given_score, {})],
    ids=["auto", "a fit loader", "a fitted score"],
)
def test_augmented_training_rows_are_known_by_their_targets(score, options):
    conformal = ConformalCallback(score(), **options)
    with pytest.raises(ValueError, match="targets of training rows"):
        trainer(conformal).fit(Model("regression"), loader(JITTERED, shuffle=True), [loader(TRAIN), loader(FIT)])
    assert conformal.predictor.n_calibration == 0


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def test_also_in_other_layouts_and_under_a_step_that_scales_the_targets():
    class Scaling(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(self(batch.x), batch.y)

        def validation_step(self, batch, batch_idx):
            return {"preds": 10 * self(batch[0]), "target": 10 * batch[1]}

    train = loader(JITTERED, collate_fn=lambda rows: Batch(*default_collate(rows)[:2]))
    with pytest.raises(ValueError, match="targets of training rows"):
        trainer(ConformalCallback(given_score())).fit(Scaling("regression"), train, loader(TRAIN))


@pytest.mark.parametrize("validation", [loader(OTHER), None], ids=["with validation", "without"])
@pytest.mark.parametrize("rows", [TRAIN, JITTERED], ids=["copies", "augmented"])
@pytest.mark.filterwarnings("ignore:this training has no validation")
def test_a_checkpoint_knows_its_training_rows(validation, rows):
    run = trainer(ConformalCallback(given_score()), limit_val_batches=1.0 if validation else 0)
    run.fit(Model("regression"), loader(TRAIN), validation)
    run.save_checkpoint("last.ckpt")
    run, options = trainer(conformal := ConformalCallback(given_score())), {"weights_only": True, "verbose": False}
    with pytest.raises(ValueError, match="training rows"):
        run.validate(Model("regression"), loader(rows), ckpt_path="last.ckpt", **options)
    run.validate(Model("regression"), loader(regression_data(99, 3)), ckpt_path="last.ckpt", **options)
    assert conformal.predictor.n_calibration == 99


def test_training_rows_are_not_read_again():
    class Counting(TensorDataset):
        reads = 0

        def __getitem__(self, row):
            self.reads += 1
            return super().__getitem__(row)

    train = Counting(*TRAIN.tensors)
    trainer(ConformalCallback(given_score())).fit(Model("regression"), loader(train), loader(OTHER))
    assert train.reads == len(train)


@pytest.mark.parametrize("step", [1, 2, 4, 100])
def test_targets_that_are_equal_by_chance_calibrate(step):
    rounded = [TensorDataset(x, (y / step).round(), index) for x, y, index in (TRAIN.tensors, OTHER.tensors)]
    trainer(conformal := ConformalCallback(given_score())).fit(Model("regression"), *map(loader, rounded))
    assert conformal.predictor.n_calibration == 200


def test_one_row_of_each_class_on_both_sides_calibrates():
    class Classifier(Model):
        def loss(self, preds, y):
            return torch.nn.functional.cross_entropy(preds, y)

    model, rows = Classifier(), [TensorDataset(each.tensors[0], *[torch.arange(200)] * 2) for each in (TRAIN, OTHER)]
    model.linear = torch.nn.Linear(4, 200)
    trainer(conformal := ConformalCallback(ct.SingleLabelScore())).fit(model, *map(loader, rows))
    assert conformal.predictor.n_calibration == 200
