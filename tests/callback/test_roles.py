"""Which rows calibrate, which measure, and what is logged."""

import math

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import BatchSampler, IterableDataset, SubsetRandomSampler, TensorDataset

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import (
    Model,
    by_hand,
    coverage,
    label_data,
    loader,
    logged,
    outputs,
    plain_score,
    regions,
    regression_data,
    trainer,
)


class Watcher(pl.Callback):
    """Notes the number of calibration rows and the threshold after each validation."""

    def __init__(self, conformal):
        self.conformal, self.rows, self.thresholds = conformal, [], []

    def on_validation_end(self, trainer, pl_module):
        predictor = self.conformal.predictor
        self.rows.append(predictor.n_calibration)
        self.thresholds.append(predictor.threshold() if predictor.n_calibration else None)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_the_sanity_check_never_calibrates_and_each_pass_starts_afresh():
    watcher = Watcher(ConformalCallback(plain_score()))
    run = trainer(watcher.conformal, watcher, val_check_interval=2)
    run.fit(Model(), loader(label_data(256, 0)), loader(label_data(199, 1)))
    assert watcher.rows == [0, 199, 199]
    assert watcher.thresholds[1] != watcher.thresholds[2]


@pytest.mark.parametrize("order", ["fce", "ecf", "cef", "efc"])
@pytest.mark.parametrize("by_key", [False, True])
def test_loaders_take_their_roles_in_any_order(order, by_key):
    data = {"f": regression_data(80, 1), "c": regression_data(99, 2), "e": regression_data(120, 3)}
    fit, calibration, evaluation = "fce" if by_key else map(order.index, "fce")
    conformal = ConformalCallback(
        ct.EllipsoidScore(), fit_loader=fit, calibration_loader=calibration, evaluation_loader=evaluation
    )
    loaders, model, run = {role: loader(data[role]) for role in order}, Model("regression"), trainer(conformal)
    run.validate(model, loaders if by_key else list(loaders.values()), verbose=False)
    expected = by_hand(ct.EllipsoidScore().fit(**outputs(model, data["f"])), model, data["c"])
    assert conformal.predictor.threshold() == expected.threshold()
    assert logged(run)["conformal/coverage"] == pytest.approx(coverage(expected, model, data["e"]))


def test_coverage_without_an_evaluation_loader_comes_from_random_halves():
    model, data, run = Model(), label_data(600, 0), trainer(ConformalCallback(plain_score(), size_rows=0))
    by_score = plain_score().score(**outputs(model, data)).argsort()  # Halves by position would cover nothing.
    run.validate(model, loader(TensorDataset(*data[by_score])), verbose=False)
    assert logged(run)["conformal/coverage"] == pytest.approx(0.9, abs=0.02)
    coverages = []
    for seed in range(30):
        run.validate(model, loader(label_data(198, seed), 256), verbose=False)
        coverages.append(logged(run)["conformal/coverage"])
    assert torch.tensor(coverages).mean() == pytest.approx(0.9, abs=0.025)  # Three standard errors.
    assert torch.tensor(coverages).std() > 0.02  # On the calibration rows themselves it would be constant.


def test_logged_sizes_are_those_of_the_regions_or_of_a_stated_sample():
    data, model = label_data(900, 1), Model()
    counts = regions(by_hand(plain_score(), model, data), model, data).count().value.double()
    results = {}
    for size_rows, batch_size in [(4096, 64), (200, 64), (200, 7)]:
        run = trainer(ConformalCallback(plain_score(), size_rows=size_rows))
        (results[size_rows, batch_size],) = run.validate(model, loader(data, batch_size), verbose=False)
    whole, sample = results[4096, 64], results[200, 64]
    assert whole["conformal/log_size"] == pytest.approx(float(counts[counts > 0].log().mean()))
    assert whole["conformal/median_size"] == pytest.approx(float(counts.quantile(0.5)))
    assert (whole["conformal/size_rows"], sample["conformal/size_rows"]) == (900, 200)
    assert sample["conformal/log_size"] == pytest.approx(whole["conformal/log_size"], abs=0.15)
    assert sample == results[200, 7]


def test_model_checkpoint_monitors_the_size():
    class Sizes(pl.Callback):
        def on_validation_end(self, trainer, pl_module):
            sizes.append(logged(trainer)["conformal/log_size"])

    sizes, best = [], ModelCheckpoint("checkpoints", monitor="conformal/log_size")
    run = trainer(ConformalCallback(ct.InteractionScore()), best, Sizes(), max_epochs=4, num_sanity_val_steps=0)
    run.fit(Model(), loader(label_data(256, 0), 16), loader(label_data(199, 1)))
    assert len(set(sizes)) == 4
    assert float(best.best_model_score) == min(sizes)


@pytest.mark.parametrize("key", ["threshold", "log_size"])
def test_too_few_rows_warn_and_do_not_stop_the_training(key):
    conformal = ConformalCallback(ct.EllipsoidScore())
    run = trainer(conformal, EarlyStopping(f"conformal/{key}", patience=5), max_epochs=3)
    with pytest.warns(ct.ConformalWarning, match="needs at least 9 calibration rows, but there are 8"):
        run.fit(Model("regression"), loader(regression_data(64, 0)), loader(regression_data(8, 1)))
        assert conformal.predictor.threshold() == math.inf
    assert run.current_epoch == 3
    assert all(map(math.isfinite, logged(run).values()))


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (loader(label_data(199, 1)), {"limit_val_batches": 2}, "limit_val_batches=2 "),
        (loader(label_data(199, 1)), {"limit_val_batches": 0.5}, "limit_val_batches=0.5 "),
        (loader(Stream(label_data(199, 1))), {"limit_val_batches": 1}, "limit_val_batches=1 "),
        (loader(label_data(199, 1), drop_last=True), {}, "drop_last=True leaves out the last 7 rows"),
        (loader(label_data(199, 1), 1, batch_sampler=BatchSampler(range(199), 64, True)), {}, "the last 7 rows"),
    ],
)
def test_cutting_the_calibration_rows_is_refused(rows, options, cause):
    with pytest.raises(ValueError, match=cause):
        trainer(ConformalCallback(plain_score()), **options).validate(Model(), rows, verbose=False)


def test_a_limit_that_cuts_only_other_loaders_is_silent():
    conformal = ConformalCallback(plain_score(), evaluation_loader=1)
    trainer(conformal, limit_val_batches=2).validate(Model(), [loader(label_data(n, n)) for n in (128, 300)])
    assert conformal.predictor.n_calibration == 128


def test_several_levels_and_several_test_loaders():
    model, calibration, tests = Model(), label_data(199, 1), [label_data(100, 2), label_data(80, 3)]
    run = trainer(ConformalCallback(plain_score(), alpha=[0.1, 0.25]))
    run.validate(model, loader(calibration), verbose=False)
    expected, values = by_hand(plain_score(), model, calibration), logged(run)
    assert values["conformal/threshold"] == values["conformal/threshold_0.1"] == pytest.approx(expected.threshold(0.1))
    assert values["conformal/threshold_0.25"] == pytest.approx(expected.threshold(0.25))
    run.test(model, [loader(test) for test in tests], verbose=False)
    for number, test in enumerate(tests):
        found = logged(run)[f"conformal/coverage_0.25/dataloader_idx_{number}"]
        assert found == pytest.approx(coverage(expected, model, test, alpha=0.25))
    batch = run.predict(model, loader(tests[0]))[0]
    assert batch["conformal/region_0.25"].threshold[0] == expected.threshold(0.25)


def test_rows_outside_the_training_sampler_never_fit_the_score():
    data, model = regression_data(300, 0), Model("regression")
    conformal = ConformalCallback(ct.EllipsoidScore())
    train, calibration = (loader(data, sampler=SubsetRandomSampler(rows)) for rows in (range(200), range(200, 300)))
    trainer(conformal).fit(model, train, calibration)
    score = ct.EllipsoidScore().fit(**outputs(model, TensorDataset(*data[:200])))
    expected = by_hand(score, model, TensorDataset(*data[200:]))
    assert conformal.predictor.threshold() == pytest.approx(expected.threshold(), rel=1e-5)


@pytest.mark.parametrize("train", [None, "read once"])
def test_without_readable_training_rows_half_of_the_calibration_rows_fit(train):
    conformal, calibration = ConformalCallback(ct.InteractionScore()), loader(label_data(200, 1))
    with pytest.warns(ct.ConformalWarning, match="cannot fit the score on the training loader.*Half of"):
        if train is None:
            trainer(conformal).validate(Model(), calibration)
        else:
            trainer(conformal).fit(Model(), loader(Stream(iter(label_data(128, 0)))), calibration)
    assert conformal.predictor.n_calibration == 100


def test_a_repeated_index_counts_once_and_ties_count_all():
    data, model = label_data(60, 1), Model(returns=["index"])
    conformal = ConformalCallback(plain_score())
    for index, rows in [(torch.arange(60).repeat(2), 60), (torch.arange(120), 120)]:
        twice = TensorDataset(*data[torch.arange(60).repeat(2)][:2], index)
        trainer(conformal).validate(model, loader(twice), verbose=False)
        assert conformal.predictor.n_calibration == rows
    with pytest.raises(ValueError, match="index must name each row of the whole data set"):
        trainer(conformal).validate(model, loader(TensorDataset(*data[:][:2], torch.arange(60) % 16)))


@pytest.mark.parametrize("role", ["training", "fit", "evaluation"])
def test_the_calibration_rows_in_another_role_are_refused(role):
    calibration = regression_data(64, 0)
    train, fit, evaluation = (
        loader(calibration if each == role else regression_data(64, 1)) for each in ("training", "fit", "evaluation")
    )
    run = trainer(ConformalCallback(ct.EllipsoidScore(), fit_loader=1, evaluation_loader=2))
    with pytest.raises(ValueError, match=f"loader 0, which calibrates, shares rows with the {role} loader"):
        run.fit(Model("regression"), train, [loader(calibration), fit, evaluation])


def test_a_training_without_validation_warns():
    with pytest.warns(ct.ConformalWarning, match="no validation"):
        trainer(ConformalCallback(plain_score())).fit(Model(), loader(label_data(64, 0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: out["preds"].sum(), "needs validation_step to return .* it returned Tensor"),
        (lambda out: {"logits": out["preds"]}, r"returned the keys \['logits',"),
        (lambda out: {**out, "target": out["target"][1:]}, r"target of shape \(63, 5\)"),
        (lambda out: {**out, "target": out["target"] / 2}, "(?s)0.*1.*in batch 0 of loader 0"),
        (lambda out: {**out, "preds": out["preds"] * math.nan}, "NaN"),
        (lambda out: {**out, "index": out["preds"][:, 0]}, "index must hold integers or strings"),
        (lambda out: {**out, "groups": ["a"]}, "groups has 1 entries"),
    ],
)
def test_a_wrong_step_result_is_named(change, message):
    class Wrong(Model):
        def validation_step(self, batch, batch_idx):
            return change(super().validation_step(batch, batch_idx))

    with pytest.raises(ValueError, match=message):
        trainer(ConformalCallback(plain_score())).validate(Wrong(), loader(label_data(64, 1)))


def test_a_step_that_returns_nothing_fails_before_any_training():
    model, run = Model(), trainer(ConformalCallback(plain_score()))
    model.validation_step = lambda batch, batch_idx: None
    with pytest.raises(ValueError, match="it returned NoneType"):
        run.fit(model, loader(label_data(64, 0)), loader(label_data(64, 1)))
    assert run.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1.0}, "strictly between 0 and 1"),
        ({"alpha": []}, "empty"),
        ({"score": "log"}, "must be a Score"),
        ({"fit_loader": 0, "calibration_loader": 0}, "must be different"),
        ({"fit_loader": loader([1])}, "not the loader itself"),
        ({"size_rows": -1}, "size_rows"),
        ({"score": ct.CrossConformalPredictor(plain_score())}, "several models"),
        ({"evaluation_loader": "held out"}, r"'held out', but the validation loaders are \[0, 1\]"),
        ({"evaluation_loader": 0, "fit_loader": 1}, "none is left to calibrate"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        conformal = ConformalCallback(**{"score": plain_score(), **options})
        trainer(conformal).validate(Model(), [loader(label_data(64, seed)) for seed in (1, 2)])
