"""Every method gives, through the callback, what it gives by hand."""

import copy

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import (
    DATA,
    Model,
    by_hand,
    coverage,
    groups_of,
    label_data,
    loader,
    logged,
    outputs,
    plain_score,
    regions,
    regression_data,
    trainer,
)

METHODS = {
    "interaction": ("labels", lambda: ct.InteractionScore()),
    "learned_interaction": ("labels", lambda: ct.LearnedInteractionScore()),
    "recall": ("labels", lambda: ct.RecallPredictor()),
    "binary_relevance": ("labels", lambda: ct.BinaryRelevancePredictor()),
    "ellipsoid": ("regression", lambda: ct.EllipsoidScore()),
    "local_ellipsoid": ("regression", lambda: ct.EllipsoidScore(ct.LocalCovariance(neighbors=20))),
    "learned_density": ("regression", lambda: ct.EllipsoidScore(ct.LearnedCovariance(), density=True)),
    "box": ("regression", lambda: ct.CopulaScore()),
    "normalized_box": ("regression", lambda: ct.CopulaScore(normalized=True)),
}


@pytest.mark.parametrize("name", METHODS)
def test_fit_test_and_predict_equal_the_calibration_by_hand(name):
    task, make = METHODS[name]
    train, fit, calibration, test = (DATA[task](n, seed) for seed, n in enumerate((200, 100, 150, 90)))
    method, model = make(), Model(task)
    is_rule = not isinstance(method, ct.Score)
    conformal = ConformalCallback(
        store_rows=True, score=method, fit_loader=None if is_rule else 1, path="saved.safetensors"
    )
    run = trainer(conformal, ModelCheckpoint("checkpoints"))
    run.fit(model, loader(train), [loader(calibration), loader(fit)])

    more = {"train_target": train.tensors[1]} if name == "learned_interaction" else {}
    expected = make() if is_rule else ct.ConformalPredictor(make().fit(**outputs(model, fit), **more))
    expected.calibrate(**outputs(model, calibration))
    assert conformal.predictor.n_calibration == 150
    assert conformal.predictor.threshold(0.1) == pytest.approx(expected.threshold(0.1), rel=1e-4)
    assert ct.load("saved.safetensors").threshold(0.1) == conformal.predictor.threshold(0.1)
    assert is_rule or not method.is_fitted

    fresh = trainer(ConformalCallback(make()))
    checkpoint = {"ckpt_path": run.checkpoint_callback.best_model_path, "weights_only": True}
    (result,) = fresh.test(Model(task), loader(test), verbose=False, **checkpoint)
    region = regions(expected, model, test)
    log_size = region.possible.sum(dim=1).double().log() if name == "recall" else region.log_size()
    covered = expected.covered(expected.scores(**outputs(model, test)))
    assert result["conformal/coverage"] == pytest.approx(float(covered.mean()))
    assert result["conformal/log_size"] == pytest.approx(float(log_size[log_size.isfinite()].mean()), rel=1e-3)

    batches = fresh.predict(Model(task), loader(test), **checkpoint)
    found = torch.cat([batch["conformal/region"].log_size() for batch in batches])
    assert torch.allclose(found, region.log_size(), atol=1e-3)


def test_mu_comes_from_every_training_label_without_running_the_model():
    train, model = label_data(203, 0), Model()
    train.tensors[1][-1] = torch.tensor([1, 1, 0, 0, 0])  # The only such row, in the batch that training drops.
    train.tensors[1][:, 4] *= 1 - train.tensors[1][:, 3]
    rows_seen = []
    model.linear.register_forward_hook(lambda module, inputs, output: rows_seen.append(len(output)))
    conformal = ConformalCallback(ct.InteractionScore())
    trainer(conformal, num_sanity_val_steps=0).fit(model, loader(train, 50, drop_last=True), loader(label_data(99, 1)))
    assert conformal.predictor.score.mu.nonzero().tolist() == [[3, 4], [4, 3]]
    assert sum(rows_seen) == 200 + 99


def test_a_regression_score_learns_from_the_training_loader_with_the_latest_weights():
    train, calibration, model = regression_data(200, 0), regression_data(99, 1), Model("regression")
    conformal = ConformalCallback(ct.EllipsoidScore(ct.LocalCovariance(neighbors=20)))
    trainer(conformal, max_epochs=3).fit(model, loader(train, shuffle=True), loader(calibration))
    score = ct.EllipsoidScore(ct.LocalCovariance(neighbors=20)).fit(**outputs(model, train))
    assert conformal.predictor.threshold() == pytest.approx(by_hand(score, model, calibration).threshold(), rel=1e-5)


def test_a_learned_score_never_fits_on_the_rows_that_calibrate(monkeypatch):
    calibration, model, fitted_on = label_data(200, 1), Model(), []
    real_fit = ct.LearnedInteractionScore.fit
    monkeypatch.setattr(
        ct.LearnedInteractionScore, "fit", lambda self, **rows: fitted_on.append(rows) or real_fit(self, **rows)
    )
    conformal = ConformalCallback(ct.LearnedInteractionScore())
    trainer(conformal).fit(model, loader(label_data(150, 0)), loader(calibration))
    ((rows),) = fitted_on
    others = ~(calibration.tensors[0][:, None] == rows["features"]).all(dim=2).any(dim=1)
    expected = by_hand(conformal.predictor.score, model, torch.utils.data.TensorDataset(*calibration[others]))
    assert (len(rows["target"]), len(rows["train_target"]), conformal.predictor.n_calibration) == (100, 150, 100)
    assert conformal.predictor.threshold() == pytest.approx(expected.threshold(), rel=1e-5)


def test_a_covariance_from_the_model_needs_no_fit():
    class WithSpread(Model):
        def validation_step(self, batch, batch_idx):
            return {**super().validation_step(batch, batch_idx), "features": spread(batch[0])}

    def spread(x):
        return (0.3 + x[:, :1].abs()).expand(-1, 5)

    data, model, score = (
        regression_data(99, 1),
        WithSpread("regression"),
        ct.EllipsoidScore(ct.PredictedCovariance("std")),
    )
    conformal = ConformalCallback(score)
    trainer(conformal).validate(model, loader(data), verbose=False)
    rows = outputs(model, data)
    distances = ((rows["target"] - rows["preds"]) / spread(rows["features"])).norm(dim=1)
    assert conformal.predictor.threshold() == pytest.approx(float(distances.sort().values[89]), rel=1e-5)


def test_one_target_and_missing_targets():
    class OneTarget(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return {"preds": self(batch[0])[:, 0], "target": batch[1][:, 0]}

    data, model = regression_data(109, 1), OneTarget("regression")
    data.tensors[1][:10] = torch.nan
    conformal = ConformalCallback(ct.EllipsoidScore(drop_missing=True), fit_loader=0)
    run = trainer(conformal)
    run.validate(model, [loader(regression_data(50, 0)), loader(data)], verbose=False)
    errors = (data.tensors[1] - outputs(model, data)["preds"])[10:, 0].abs()
    assert conformal.predictor.n_calibration == 99
    assert logged(run)["conformal/median_size"] == pytest.approx(2 * float(errors.sort().values[89]), rel=1e-4)


def test_groups_get_their_own_thresholds_and_an_unseen_one_gets_everything():
    calibration, test, model = label_data(200, 1), label_data(150, 2), Model(returns=["groups"])
    conformal = ConformalCallback(plain_score())
    run = trainer(conformal)
    run.validate(model, loader(calibration), verbose=False)
    expected = by_hand(plain_score(), model, calibration, groups=groups_of(calibration.tensors[0]))
    for group in ("high", "low"):
        assert conformal.predictor.threshold(group=group) == expected.threshold(group=group)

    (result,) = run.test(model, loader(test), verbose=False)
    covered = regions(expected, model, test, groups=groups_of(test.tensors[0])).contains(test.tensors[1]).double()
    high = test.tensors[0][:, 1] > 0
    assert result["conformal/worst_group_coverage"] == pytest.approx(min(covered[high].mean(), covered[~high].mean()))

    model.predict_step = lambda batch, batch_idx: {"preds": model(batch[0]), "groups": [7] * len(batch[0])}
    with pytest.warns(ct.ConformalWarning, match="group '7' has 0"):
        batches = run.predict(model, loader(test))
    assert (batches[0]["conformal/region"].count().value == 32).all()


@pytest.mark.parametrize(
    "rule", [lambda: ct.ConformalPredictor(plain_score()), ct.RecallPredictor, ct.BinaryRelevancePredictor]
)
def test_non_empty_regions_are_measured_as_they_are_given(rule):
    calibration, test, model = label_data(200, 1), label_data(150, 2), Model()
    model.linear.weight.data *= 0.2  # Unsure, so that regions are often empty.
    results = {}
    for non_empty in (False, True):
        run = trainer(ConformalCallback(rule(), alpha=0.8, non_empty=non_empty))
        run.validate(model, loader(calibration), verbose=False)
        (results[non_empty],) = run.test(model, loader(test), verbose=False)
    predictor, target = rule().calibrate(**outputs(model, calibration)), test.tensors[1].bool()
    region = regions(predictor, model, test, alpha=0.8, non_empty=True)
    if isinstance(predictor, ct.RecallPredictor):
        covered = 1 - (target & ~region.possible).sum(dim=1) / target.sum(dim=1).clamp(min=1)
    else:
        covered = region.contains(target).double()
    assert results[True]["conformal/coverage"] == pytest.approx(float(covered.mean()))
    assert results[True]["conformal/coverage"] >= results[False]["conformal/coverage"]
    assert results[True]["conformal/empty"] == 0


def test_a_calibrated_predictor_tests_as_it_is_and_is_never_changed():
    model, test = Model(), label_data(150, 2)
    given = by_hand(plain_score(), model, label_data(99, 1))
    before, run = copy.deepcopy(given), trainer(ConformalCallback(given))
    (result,) = run.test(model, loader(test), verbose=False)
    assert result["conformal/coverage"] == pytest.approx(coverage(before, model, test))
    run.validate(model, loader(test), verbose=False)
    assert (given.n_calibration, given.threshold()) == (99, before.threshold())


@pytest.mark.parametrize("name", ["interaction", "ellipsoid", "recall"])
def test_plots_reach_tensorboard(name):
    task, make = METHODS[name]
    logger = TensorBoardLogger("logs")
    run = trainer(ConformalCallback(make(), plots=True), logger=logger)
    run.fit(Model(task, returns=["groups"]), loader(DATA[task](64, 0)), loader(DATA[task](150, 1)))
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    plots = {"size_distribution", "coverage_by_group", *(["coverage_by_level"] * (name != "recall"))}
    assert set(tags["images"]) == {f"conformal/{plot}" for plot in plots}
    assert {"conformal/threshold", "conformal/coverage", "conformal/log_size"} <= set(tags["scalars"])


def test_plots_without_tensorboard_warn():
    with pytest.warns(ct.ConformalWarning, match="needs a TensorBoardLogger"):
        trainer(ConformalCallback(plain_score(), plots=True)).validate(Model(), loader(label_data(99, 1)))
