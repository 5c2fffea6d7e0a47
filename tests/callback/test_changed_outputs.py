"""`run_model` refuses a model whose outputs the step changed, and serves one whose outputs it only repacked."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from conformal_torch.weights import record_weights
from tests.callback.models import Model, loader, regression_data, trainer

FIT, ROWS, NEW = (regression_data(99, seed) for seed in range(3))
X = NEW.tensors[0]
CHANGED = "validation_step changed the outputs"


class Stepping(Model):
    def __init__(self, step, forward=lambda outputs: outputs):
        super().__init__("regression")
        self.step, self.after = step, forward

    def forward(self, x, **switches):
        return self.after(self.linear(x), **switches)

    def validation_step(self, batch, batch_idx):
        preds = self.step(self, batch[0])
        return {"preds": preds, "target": batch[1][: len(preds)]}


class Unscale(nn.Module):
    def forward(self, outputs):
        return outputs * 10 + 100


def calibrated(model, score=None, rows=ROWS):
    score = score or ct.EllipsoidScore().fit(preds=FIT.tensors[1] * 0, target=FIT.tensors[1])
    first, second = ConformalCallback(score, path="c.st"), ConformalCallback(score)
    trainer(first, second).validate(model, loader(rows), verbose=False)
    assert first.predictor.metadata == second.predictor.metadata
    assert not any("forward" in vars(part) for part in model.modules())
    return ct.load("c.st")


@pytest.mark.parametrize(
    "step",
    [
        lambda model, x: model(x) * 10 + 100,
        lambda model, x: model.forward(x) * 10 + 100,
        lambda model, x: model.linear(x) * 10 + 100,
        lambda model, x: model(x).mul_(10).add_(100),
    ],
    ids=["a call", "forward itself", "a part", "in place"],
)
def test_outputs_in_other_units_are_refused_and_a_module_that_converts_them_is_served(step):
    predictor = calibrated(model := Stepping(step))
    for each in (model, model.linear, nn.Sequential(model)):
        with pytest.raises(ValueError, match=CHANGED):
            ct.run_model(predictor, each, X)
    served = ct.run_model(predictor, nn.Sequential(model, Unscale()), X)
    assert torch.equal(served.center.float(), model(X) * 10 + 100)
    assert not any(part._forward_hooks for part in model.modules())


def test_a_part_is_refused_where_forward_converts_its_outputs():
    predictor = calibrated(model := Stepping(lambda model, x: model(x), Unscale()))
    assert torch.equal(ct.run_model(predictor, model, X).center.float(), model(X))
    with pytest.raises(ValueError, match=CHANGED):
        ct.run_model(predictor, model.linear, X)


def test_calibrating_again_forgets_the_step():
    predictor = calibrated(model := Stepping(lambda model, x: model(x).flip(1)))
    with pytest.raises(ValueError, match=CHANGED):
        ct.run_model(predictor, model, X)
    record_weights(predictor.calibrate(model(ROWS.tensors[0]), ROWS.tensors[1]), model)
    assert torch.equal(ct.run_model(predictor, model, X).center.float(), model(X))


@pytest.mark.parametrize(
    ("step", "forward"),
    [
        (lambda model, x: model(x).double(), nn.Identity()),
        (lambda model, x: model(x).bfloat16().float(), nn.Identity()),
        (lambda model, x: model(x[None])[0], nn.Identity()),
        (lambda model, x: model(x)["logits"], lambda outputs: {"logits": outputs, "hidden": outputs + 1}),
        (lambda model, x: model(x)[1], lambda outputs: (outputs.sum(), outputs)),
        (lambda model, x: torch.cat([model(part) for part in x.split(10)]), nn.Identity()),
        (lambda model, x: model(x)[:-1], nn.Identity()),
        (lambda model, x: [model(x + 1), model(x)][1], nn.Identity()),
        (lambda model, x: torch.vmap(model)(x), nn.Identity()),
        (lambda model, x: model.linear(x).relu(), torch.relu),
        (lambda model, x: model(x, raw=True) * 2, lambda outputs, raw=False: outputs if raw else outputs * 2),
    ],
    ids=["wider", "narrower", "reshaped", "logits", "tuple", "chunks", "fewer", "twice", "vmap", "inlined", "switch"],
)
def test_outputs_that_are_only_repacked_are_served(step, forward):
    predictor = calibrated(model := Stepping(step, forward))
    assert torch.equal(ct.run_model(predictor, model, X).center, predictor.predict(model(X)).center)


def test_the_log_softmax_of_classes_is_no_change():
    rows = TensorDataset(ROWS.tensors[0], ROWS.tensors[1].argmax(dim=1))
    predictor = calibrated(model := Stepping(lambda model, x: model(x).log_softmax(-1)), ct.SingleLabelScore(), rows)
    served, expected = ct.run_model(predictor, model, X), predictor.predict(model(X).log_softmax(-1))
    assert torch.equal(served.log_size(), expected.log_size())


def test_a_step_that_fails_leaves_the_module_as_it_was():
    with pytest.raises(ZeroDivisionError):
        calibrated(model := Stepping(lambda model, x: 1 / 0))
    assert not any("forward" in vars(part) for part in model.modules())
