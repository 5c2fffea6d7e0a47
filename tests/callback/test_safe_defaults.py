"""Slips around the callback give the right result or a refusal, and models need no change to be calibrated."""

import copy
import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from conformal_torch.weights import check_weights, record_weights
from tests.callback.models import Model, by_hand, label_data, loader, logged, plain_score, regression_data, trainer

TRAIN, VALIDATION = label_data(200, 0), label_data(150, 1)
X = label_data(20, 2).tensors[0]


class Functional(Model):
    def forward(self, x):
        return self.linear(nn.functional.dropout(x, 0.2, self.training))


def with_batch_statistics():
    model = Model()
    model.dropout = nn.BatchNorm1d(4)
    return model


def fitted(model, *others, **options):
    conformal = ConformalCallback(plain_score(), **options)
    run = trainer(conformal, *others)
    run.fit(model, loader(TRAIN), loader(VALIDATION))
    return conformal, run


@pytest.mark.parametrize("make", [lambda: Model(dropout=0.2), Functional, with_batch_statistics])
def test_outputs_of_training_mode_are_refused_and_run_model_gives_the_right_ones(make):
    conformal, _ = fitted(model := make())
    served = ct.run_model(conformal.predictor, model, X)
    assert model.training and model.dropout.training
    assert torch.equal(served.log_size(), conformal.predictor.predict(model.eval()(X)).log_size())
    with pytest.raises(ValueError, match="training mode"), torch.no_grad():
        conformal.predictor.predict(model.train()(X).numpy())


def test_a_model_without_dropout_and_the_trainers_own_outputs_are_not_refused():
    conformal, _ = fitted(model := Model())
    assert len(conformal.predictor.predict(model(X))) == len(X)
    conformal, run = fitted(model := Model(dropout=0.2))
    preds = torch.cat([batch["preds"] for batch in run.predict(model, loader(label_data(99, 3)))])
    assert model.training and len(conformal.predictor.predict(preds)) == 99
    assert pickle.loads(pickle.dumps(conformal.predictor)).threshold() == conformal.predictor.threshold()


def test_outputs_of_other_weights_are_refused():
    conformal, _ = fitted(model := Model())
    other = copy.deepcopy(model.linear)
    assert len(conformal.predictor.predict(other(X))) == len(X)
    other.weight.data += 1
    for call in (lambda: conformal.predictor.predict(other(X)), lambda: ct.run_model(conformal.predictor, other, X)):
        with pytest.raises(ct.StaleCalibrationError):
            call()
    model.linear.load_state_dict(other.state_dict())
    with pytest.raises(ct.StaleCalibrationError), torch.no_grad():
        conformal.predictor.predict(model(X))


def test_weights_that_cannot_be_seen_match_nothing():
    model, predictor = Model(), by_hand(plain_score(), Model(), VALIDATION)
    record_weights(predictor, model)
    for parameter in model.parameters():
        parameter.data = torch.empty(0)  # As ZeRO-3 leaves them.
    with pytest.raises(ct.StaleCalibrationError, match="cannot be seen"):
        check_weights(predictor, model)
    with pytest.raises(ValueError, match="cannot be seen"):
        record_weights(predictor, model)


class Worsening(Model):
    def on_validation_epoch_end(self):
        self.log("badness", abs(self.current_epoch - 1.0))


def test_the_file_belongs_to_the_best_checkpoint():
    best, conformal = pl.callbacks.ModelCheckpoint(monitor="badness"), ConformalCallback(plain_score(), path="c.st")
    with pytest.warns(ct.ConformalWarning, match="not of the last epoch"):
        trainer(conformal, best, max_epochs=3).fit(model := Worsening(), loader(TRAIN), loader(VALIDATION))
    model.load_state_dict(torch.load(best.best_model_path, weights_only=True)["state_dict"])
    check_weights(ct.load("c.st"), model)
    assert ct.load("c.st").threshold() == pytest.approx(by_hand(plain_score(), model, VALIDATION).threshold())


def test_no_file_is_left_for_a_checkpoint_that_no_validation_saw():
    with pytest.warns(ct.ConformalWarning, match="is as it was before"):
        fitted(Model(), pl.callbacks.ModelCheckpoint(every_n_train_steps=3), path="c.st")
    assert not Path("c.st").exists()


def test_a_training_that_ends_between_validations_leaves_the_earlier_file():
    fitted(Model(), path="c.st")
    before, run = Path("c.st").read_bytes(), trainer(ConformalCallback(plain_score(), path="c.st"), max_epochs=2)
    run.fit_loop.epoch_loop.max_steps = 6
    with pytest.warns(ct.ConformalWarning, match="c.st is as it was before"):
        run.fit(Model(), loader(TRAIN), loader(label_data(99, 5)))
    assert Path("c.st").read_bytes() == before


def test_dropout_is_seen_in_the_graph_of_the_outputs():
    model = Model()
    model.dropout = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))
    conformal, _ = fitted(model)
    outputs = [model(X), copy.deepcopy(model)(X)]
    model.eval()
    for each in outputs:
        with pytest.raises(ValueError, match="training mode"):
            conformal.predictor.predict(each)


def test_the_level_and_the_names_are_stored_and_are_the_default():
    names = {"output_names": list("abcde"), "feature_names": list("wxyz"), "store_rows": True}
    conformal = ConformalCallback(ct.EllipsoidScore(ct.LocalCovariance()), alpha=[0.3, 0.1], path="c.st", **names)
    trainer(conformal).fit(model := Model("regression"), loader(regression_data(99, 0)), loader(regression_data(99, 1)))
    stored = ct.load("c.st")
    assert (stored.alpha, stored.output_names, stored.feature_names) == (0.3, list("abcde"), list("wxyz"))
    (result,) = trainer(ConformalCallback(stored)).test(model, loader(regression_data(50, 2)), verbose=False)
    assert result["conformal/threshold"] == pytest.approx(stored.threshold(0.3))


def copies(data, rows):
    return TensorDataset(data.tensors[0][rows], data.tensors[1][rows], torch.arange(len(rows)))


@pytest.mark.parametrize(
    "validation",
    [
        loader(Subset(TRAIN, range(190, 200))),
        loader(TRAIN, sampler=SubsetRandomSampler(range(50))),
        loader(copies(TRAIN, torch.arange(199, 0, -2))),
        loader(torch.utils.data.ConcatDataset([VALIDATION, copies(TRAIN, torch.arange(40))])),
    ],
    ids=["a subset", "a sampler", "copies in another order", "some copies among other rows"],
)
def test_training_rows_never_calibrate(validation):
    conformal = ConformalCallback(plain_score(), path="c.st")
    with pytest.raises(ValueError, match="training"):
        trainer(conformal).fit(Model(), loader(TRAIN, shuffle=True), validation)
    assert conformal.predictor.n_calibration == 0 and not Path("c.st").exists()


def test_parts_of_one_data_set_calibrate_but_not_later_on_the_training_part():
    parts = [loader(Subset(TRAIN, rows)) for rows in (range(100), range(100, 200))]
    conformal = ConformalCallback(plain_score())
    (run := trainer(conformal)).fit(model := Model(), *parts)
    assert conformal.predictor.n_calibration == 100
    with pytest.raises(ValueError, match="training"):
        conformal.recalibrate(run, model, loader(copies(TRAIN, torch.arange(100))), ckpt_path=None)


def test_the_rows_of_a_given_fit_never_calibrate():
    x, y, _ = (data := regression_data(80, 0)).tensors
    score = ct.EllipsoidScore().fit(preds=Model().linear(x), target=y)
    with pytest.raises(ValueError, match="rows that fitted the score"):
        trainer(ConformalCallback(score)).validate(Model("regression"), loader(data), verbose=False)


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"limit_val_batches": 1}, {"max_steps": 4}])
def test_a_debugging_run_trains_and_gives_no_calibration(options):
    conformal = ConformalCallback(plain_score(), path="c.st")
    run = trainer(conformal, pl.callbacks.ModelCheckpoint(monitor="conformal/log_size"), **options)
    with pytest.warns(ct.ConformalWarning, match="no calibration and no coverage"):
        run.fit(model := Model(), loader(TRAIN), loader(TRAIN if "max_steps" in options else VALIDATION))
    assert run.global_step and "conformal/coverage" not in logged(run) and not Path("c.st").exists()
    with pytest.raises(ValueError, match=r"limit_val_batches|shares rows"):
        conformal.predictor.predict(model(X))
    if "fast_dev_run" in options:
        assert run.test(model, loader(VALIDATION), verbose=False) == [{}]


def test_rows_that_a_sampler_balances_do_not_calibrate():
    balanced = torch.utils.data.WeightedRandomSampler(1 + VALIDATION.tensors[1][:, 0], 100)
    with pytest.raises(ValueError, match="WeightedRandomSampler"):
        trainer(ConformalCallback(plain_score())).validate(Model(), loader(VALIDATION, sampler=balanced))


def test_the_first_batches_of_shuffled_rows_calibrate():
    conformal = ConformalCallback(plain_score())
    trainer(conformal, limit_val_batches=1).validate(Model(), loader(VALIDATION, shuffle=True), verbose=False)
    assert conformal.predictor.n_calibration == 64


def test_coverage_is_not_logged_from_a_half_that_gets_everything():
    (result,) = trainer(ConformalCallback(ct.BinaryRelevancePredictor())).validate(Model(), loader(label_data(60, 1)))
    assert "conformal/coverage" not in result and result["conformal/median_size"] < 2**5


def test_raw_rows_and_other_files_are_refused_before_the_training():
    model, rows = Model("regression"), [loader(regression_data(99, seed)) for seed in (0, 1)]
    local = ConformalCallback(ct.EllipsoidScore(ct.LocalCovariance()))
    with pytest.raises(ValueError, match="store_rows=True"):
        (run := trainer(local, pl.callbacks.ModelCheckpoint())).fit(model, *rows)
    assert run.global_step == 0
    (run := trainer(local)).fit(model, *rows)
    with pytest.warns(ct.ConformalWarning, match="left out of checkpoints"):
        run.save_checkpoint("by_hand.ckpt")
    assert not torch.load("by_hand.ckpt", weights_only=True)["callbacks"]
    Path("config.json").write_text("{}")
    with pytest.raises(ValueError, match="not a calibration file"):
        fitted(Model(), path="config.json")
    assert Path("config.json").read_text() == "{}"


def test_the_random_state_is_left_alone_when_the_training_rows_cannot_be_read():
    class Picky(Model):
        def validation_step(self, batch, batch_idx):
            x, y = batch
            return {"preds": self(x), "target": y}

    def state_after(*callbacks):
        torch.manual_seed(7)
        train = loader(regression_data(99, 0), sampler=SubsetRandomSampler(range(90)))
        trainer(*callbacks).fit(Picky("regression"), train, loader(TensorDataset(*regression_data(99, 1).tensors[:2])))
        return torch.get_rng_state()

    with pytest.warns(ct.ConformalWarning, match="cannot fit the score on the training loader"):
        assert torch.equal(state_after(ConformalCallback(ct.EllipsoidScore())), state_after())


def transformers_output(logits):
    from transformers.modeling_outputs import SequenceClassifierOutput

    return SequenceClassifierOutput(loss=logits.sum(), logits=logits)


@pytest.mark.parametrize(
    ("step", "extract"),
    [
        (lambda logits, y: {"loss": logits.sum(), "logits": logits, "labels": y}, None),
        (lambda logits, y: {"logits": logits, "preds": logits > 0, "labels": y}, None),
        (lambda logits, y: transformers_output(logits), None),
        (lambda logits, y: logits, lambda output, batch: (output, batch["labels"])),
    ],
    ids=["logits and labels", "beside decisions", "a transformers output", "a function"],
)
def test_steps_as_they_are(step, extract):
    class AsItIs(Model):
        def validation_step(self, batch, batch_idx):
            return step(self(batch["x"]), batch["labels"])

        predict_step = validation_step

    rows = DataLoader([{"x": x, "labels": y} for x, y, _ in VALIDATION], 64)
    conformal = ConformalCallback(plain_score(), extract=extract)
    (run := trainer(conformal)).validate(model := AsItIs(), rows, verbose=False)
    assert conformal.predictor.threshold() == by_hand(plain_score(), model, VALIDATION).threshold()
    if extract is None:
        assert len(run.predict(model, rows)[0]["conformal/region"]) == 64


def test_smoothed_training_labels_are_on_from_one_half():
    x, y, index = TRAIN.tensors
    conformal = ConformalCallback(ct.InteractionScore())
    trainer(conformal).fit(Model(), loader(TensorDataset(x, 0.05 + 0.9 * y, index)), loader(VALIDATION))
    assert torch.equal(conformal.predictor.score.mu, ct.InteractionScore().fit(target=y).mu)


@pytest.mark.parametrize(
    ("score", "cause"),
    [(ct.EllipsoidScore(ct.LearnedCovariance()), 'add "features"'), (ct.InteractionScore(), "other than 0 and 1")],
)
def test_the_sanity_check_names_the_loader_at_fault(score, cause):
    run = trainer(ConformalCallback(score, calibration_loader=1))
    with pytest.raises(ValueError, match=f"validation loader 1: .*({cause})"):
        run.fit(Model(returns=()), loader(TRAIN), [loader(VALIDATION), loader(regression_data(20, 0))])
    assert run.global_step == 0
