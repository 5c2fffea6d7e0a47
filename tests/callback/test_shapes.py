"""Batches that lost their axis of rows are read, and batches whose rows differ in shape are explained."""

import pytest

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import Model, loader, regression_data, trainer


class Changing(Model):
    def __init__(self, change, keys):
        super().__init__("regression", returns=("features", "index"))
        self.change, self.keys = change, keys

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        found = super().validation_step(batch, batch_idx)
        return found | {key: self.change(key, found[key], batch_idx) for key in self.keys}

    predict_step = validation_step


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("squeezed", [["preds"], ["preds", "target", "features", "index"]])
def test_a_last_batch_of_one_row_may_be_squeezed(width, squeezed):
    def result(squeezed):
        def change(key, values, batch_idx):
            values = values[:, :width].squeeze(1) if key in ("preds", "target") else values
            return values.squeeze() if key in squeezed else values

        model, conformal = Changing(change, ["preds", "target", "features", "index"]), ConformalCallback(score)
        (run := trainer(conformal)).fit(model, *(loader(regression_data(65, seed)) for seed in (0, 1)))
        last = run.predict(model, loader(regression_data(65, 2)))[-1]["conformal/region"]
        return conformal.predictor.n_calibration, conformal.predictor.threshold(), last.bounds()[0].tolist()

    score = ct.EllipsoidScore()
    assert result(squeezed) == result([])


def test_a_first_batch_of_one_row_is_read_by_its_target():
    rows, thresholds = loader(regression_data(20, 1), 1), []
    score = ct.EllipsoidScore().fit(preds=(data := regression_data(50, 0).tensors[1]) * 0, target=data)
    for keys in ["preds"], []:
        trainer(conformal := ConformalCallback(score)).validate(Changing(lambda _, x, __: x.squeeze(), keys), rows)
        thresholds.append(conformal.predictor.threshold())
    assert thresholds[0] == thresholds[1]


def test_rows_of_different_shapes_are_refused_with_those_shapes():
    model = Changing(lambda key, values, batch_idx: values[:, : 3 + batch_idx], ["preds", "target"])
    rows = [loader(regression_data(99, seed)) for seed in (0, 1)]
    with pytest.raises(ValueError, match=r"preds has shape \(64, 3\) in one batch and \(35, 4\) in another"):
        trainer(ConformalCallback(ct.EllipsoidScore(), fit_loader=1)).validate(model, rows, verbose=False)
