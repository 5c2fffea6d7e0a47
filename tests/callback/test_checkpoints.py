"""A calibration is used with its own weights and with no others."""

import pytest
import torch
from pytorch_lightning.callbacks import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch.optim.swa_utils import get_ema_avg_fn

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from conformal_torch.weights import check_weights
from tests.callback.models import (
    Model,
    by_hand,
    coverage,
    label_data,
    loader,
    outputs,
    plain_score,
    regression_data,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:the best checkpoint")
TRAIN, CALIBRATION, TEST = label_data(256, 0), label_data(199, 1), label_data(150, 2)
STALE = r"other weights.*trainer\.validate.*allow_stale=True"


class AveragedEachEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def trained(*callbacks, checkpoint=None, conformal=None, **options):
    """Four steps an epoch. Returns the model, the callback, the Trainer and the last checkpoint that was written."""
    model, conformal = Model(), conformal or ConformalCallback(ct.InteractionScore())
    saver = ModelCheckpoint("checkpoints", **(checkpoint or {}))
    run = trainer(conformal, saver, *callbacks, **{"max_epochs": 3, **options})
    run.fit(model, loader(TRAIN), loader(CALIBRATION))
    return model, conformal, run, saver.best_model_path


def right_threshold(model, data=CALIBRATION):
    score = ct.InteractionScore().fit(target=TRAIN.tensors[1])
    return pytest.approx(by_hand(score, model, data).threshold(), rel=1e-5)


MATCHING = {
    "default": lambda: trained(),
    "val_check_interval": lambda: trained(val_check_interval=2),
    "moving average": lambda: trained(WeightAveraging(avg_fn=get_ema_avg_fn(0.7))),
}
MISMATCHING = {
    "every_n_train_steps": lambda: trained(checkpoint={"every_n_train_steps": 5}),
    "max_steps in mid-epoch": lambda: trained(max_steps=6),
    "averaging each epoch": lambda: trained(AveragedEachEpoch(), checkpoint={"save_on_train_epoch_end": True}),
}


@pytest.mark.parametrize("setup", MATCHING)
def test_a_checkpoint_carries_the_calibration_of_its_weights(setup):
    path, model, conformal = MATCHING[setup]()[3], Model(), ConformalCallback(ct.InteractionScore())
    (result,) = trainer(conformal).test(model, loader(TEST), ckpt_path=path, weights_only=True, verbose=False)
    assert result["conformal/threshold"] == right_threshold(model)
    assert result["conformal/coverage"] == pytest.approx(coverage(conformal.predictor, model, TEST))


@pytest.mark.filterwarnings("ignore:the weights changed after the last validation")
@pytest.mark.parametrize("setup", MISMATCHING)
def test_a_stale_checkpoint_is_refused_until_it_is_recalibrated(setup):
    path, model, run = MISMATCHING[setup]()[3], Model(), trainer(ConformalCallback(ct.InteractionScore()))
    for use in (run.test, run.predict):
        with pytest.raises(ct.StaleCalibrationError, match=STALE):
            use(model, loader(TEST), ckpt_path=path)
    run.validate(model, loader(CALIBRATION), ckpt_path=path, verbose=False)
    assert run.test(model, loader(TEST), ckpt_path=path)[0]["conformal/threshold"] == right_threshold(model)


def test_the_model_in_memory_is_stale_after_stochastic_weight_averaging():
    with pytest.warns(ct.ConformalWarning, match="weights changed after the last validation"):
        model, conformal, run, _ = trained(StochasticWeightAveraging(0.05, swa_epoch_start=1))
    with pytest.raises(ct.StaleCalibrationError, match=STALE):
        run.test(model, loader(TEST))
    conformal.allow_stale, old = True, conformal.predictor.threshold()
    assert run.test(model, loader(TEST))[0]["conformal/threshold"] == pytest.approx(old)


def test_a_weights_only_checkpoint_gets_no_calibration_of_other_weights():
    first_epoch = {"save_weights_only": True, "monitor": "step", "mode": "min"}
    model, _, run, path = trained(checkpoint=first_epoch)
    with pytest.raises(ct.StaleCalibrationError, match=STALE):
        run.test(model, loader(TEST), ckpt_path=path)
    with pytest.raises(ValueError, match=r"not calibrated.*save_weights_only"):
        trainer(ConformalCallback(ct.InteractionScore())).test(Model(), loader(TEST), ckpt_path=path)


def test_the_last_step_recalibrates_the_best_checkpoint_and_saves_it():
    conformal, untouched = ConformalCallback(ct.InteractionScore(), path="out/best.safetensors"), label_data(300, 3)
    model, _, run, path = trained(conformal=conformal, checkpoint={"monitor": "step", "mode": "min"})
    run.limit_val_batches = 1
    predictor = conformal.recalibrate(run, model, loader(untouched))
    best = Model.load_from_checkpoint(path)
    assert "epoch=0" in path
    assert (predictor.n_calibration, predictor.threshold()) == (300, right_threshold(best, untouched))
    check_weights(ct.load("out/best.safetensors"), best)
    # The checkpoint's own calibration, on the rows that chose it, must not come back.
    for later in (run, trainer(ConformalCallback(ct.InteractionScore(), path="out/best.safetensors"))):
        assert later.test(Model(), loader(TEST), ckpt_path=path)[0]["conformal/calibration_rows"] == 300


def test_recalibration_can_fit_on_other_held_out_rows():
    train, chose, untouched = (regression_data(n, n) for n in (128, 100, 99))
    model, conformal = Model("regression"), ConformalCallback(ct.EllipsoidScore())
    run = trainer(conformal)
    run.fit(model, loader(train), loader(chose))
    predictor = conformal.recalibrate(run, model, loader(untouched), fit_loader=loader(chose), ckpt_path=None)
    expected = by_hand(ct.EllipsoidScore().fit(**outputs(model, chose)), model, untouched)
    assert predictor.threshold() == pytest.approx(expected.threshold(), rel=1e-5)
    with pytest.raises(ValueError, match="different rows"):
        conformal.recalibrate(run, model, loader(chose), fit_loader=loader(chose), ckpt_path=None)
    with pytest.raises(ValueError, match="not one of the Trainer's"):
        conformal.recalibrate(trainer(), model, loader(untouched), ckpt_path=None)


def test_resuming_ends_where_an_unbroken_training_does():
    _, unbroken, _, _ = trained()
    path, resumed = trained(max_epochs=1)[3], ConformalCallback(ct.InteractionScore())
    trainer(resumed, max_epochs=3).fit(Model(), loader(TRAIN), loader(CALIBRATION), ckpt_path=path, weights_only=True)
    assert resumed.predictor.threshold() == unbroken.predictor.threshold()


def test_resuming_in_mid_epoch_calibrates_on_all_rows():
    path = trained(checkpoint={"every_n_train_steps": 5}, val_check_interval=2)[3]
    resumed = ConformalCallback(ct.InteractionScore())
    run = trainer(resumed, max_epochs=3, val_check_interval=2)
    run.fit(model := Model(), loader(TRAIN), loader(CALIBRATION), ckpt_path=path)
    assert (resumed.predictor.n_calibration, resumed.predictor.threshold()) == (199, right_threshold(model))


def test_resuming_in_mid_validation_is_never_silently_short():
    class Interrupted(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2 and self.current_epoch == 1:
                raise OSError("out of power")
            return super().validation_step(batch, batch_idx)

    with pytest.raises(OSError, match="out of power"):
        run = trainer(ConformalCallback(plain_score()), OnExceptionCheckpoint("."), max_epochs=2)
        run.fit(Interrupted(), loader(TRAIN), loader(CALIBRATION))
    resumed = ConformalCallback(plain_score())
    with pytest.warns(ct.ConformalWarning, match="the pass ended after 2 of 4 batches"):
        trainer(resumed, max_epochs=2).fit(Model(), loader(TRAIN), loader(CALIBRATION), ckpt_path="on_exception.ckpt")


def test_a_function_as_phi_stays_out_of_the_checkpoint():
    def make():
        return ConformalCallback(ct.InteractionScore(phi=lambda error: error**3))

    _, conformal, _, path = trained(conformal=make(), max_epochs=1)
    (result,) = trainer(make()).test(Model(), loader(TEST), ckpt_path=path, weights_only=True)
    assert result["conformal/threshold"] == pytest.approx(conformal.predictor.threshold())
    with pytest.raises(ValueError, match="create the callback with the same function"):
        trainer(ConformalCallback(ct.InteractionScore())).test(Model(), loader(TEST), ckpt_path=path)


def test_a_checkpoint_of_another_method_is_not_adopted():
    path, conformal = trained(max_epochs=1)[3], ConformalCallback(ct.RecallPredictor())
    with pytest.warns(ct.ConformalWarning, match="ignored: it is a ConformalPredictor"):
        trainer(conformal).validate(Model(), loader(CALIBRATION), ckpt_path=path)
    assert isinstance(conformal.predictor, ct.RecallPredictor)


def test_a_checkpoint_s_settings_never_silently_replace_the_callback_s():
    path, conformal = trained(max_epochs=1)[3], ConformalCallback(ct.InteractionScore(phi=2.0))
    with pytest.warns(ct.ConformalWarning, match="other settings than the callback's"):
        trainer(conformal).test(Model(), loader(TEST), ckpt_path=path)
    with pytest.warns(ct.ConformalWarning, match="Half of the calibration rows fit it"):
        trainer(conformal).validate(Model(), loader(CALIBRATION), ckpt_path=path)
    assert conformal.predictor.score.phi == 2


def test_a_fast_dev_run_leaves_the_file():
    trained(conformal=ConformalCallback(plain_score(), path="kept.safetensors"), max_epochs=1)
    run = trainer(ConformalCallback(plain_score(), path="kept.safetensors"), fast_dev_run=True)
    with pytest.warns(ct.ConformalWarning, match="no calibration and no coverage"):
        run.fit(Model(), loader(TRAIN), loader(CALIBRATION))
    assert ct.load("kept.safetensors").n_calibration == 199


def test_a_wider_precision_keeps_the_calibration_and_a_narrower_one_does_not():
    model, conformal, _, _ = trained(max_epochs=1)
    for precision in ("bf16-mixed", "64-true"):
        assert trainer(conformal, precision=precision).test(model, loader(TEST))[0]["conformal/coverage"] > 0.8
    with pytest.raises(ct.StaleCalibrationError, match="lower precision"):
        trainer(conformal, precision="bf16-true").test(model, loader(TEST))


def test_a_changed_buffer_is_noticed():
    model, conformal = Model(), ConformalCallback(plain_score())
    model.dropout = torch.nn.BatchNorm1d(4)
    run = trainer(conformal)
    run.validate(model, loader(CALIBRATION))
    model.train()(TEST.tensors[0])
    with pytest.raises(ct.StaleCalibrationError):
        run.test(model, loader(TEST))


def test_a_failed_validation_leaves_the_calibration_and_its_file():
    model, conformal = Model(), ConformalCallback(plain_score(), path="kept.safetensors")
    run, broken = trainer(conformal), label_data(199, 5)
    run.validate(model, loader(CALIBRATION))
    threshold, broken.tensors[0][150] = conformal.predictor.threshold(), torch.nan
    with pytest.raises(ValueError, match="NaN"):
        run.validate(model, loader(broken))
    assert conformal.predictor.threshold() == ct.load("kept.safetensors").threshold() == threshold
    run.validate(model, loader(TEST))
    assert conformal.predictor.n_calibration == 150
