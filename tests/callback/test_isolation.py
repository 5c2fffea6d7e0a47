"""The callback leaves the training as it was, and works in the setups that people use."""

import copy
import random
import weakref
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from lightning.pytorch.cli import LightningCLI as UnifiedCLI
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import Subset, TensorDataset

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import (
    DATA,
    Model,
    Steps,
    by_hand,
    label_data,
    loader,
    logged,
    outputs,
    plain_score,
    regression_data,
    trainer,
)


class Busy(Model):
    """Its validation step logs, counts, collects and draws random numbers, as people's do."""

    def __init__(self, task):
        super().__init__(task, dropout=0.3)
        self.frozen = torch.nn.BatchNorm1d(4).eval()
        self.error, self.losses, self.steps = torchmetrics.MeanSquaredError(), [], 0

    def validation_step(self, batch, batch_idx):
        result = super().validation_step(batch, batch_idx)
        self.log("loss", loss := self.loss(result["preds"], batch[1]))
        self.error.update(result["preds"], batch[1])
        self.log("error", self.error)
        self.losses.append(float(loss) + random.random() + np.random.rand() + float(torch.rand(())))
        self.steps += 1
        return result


@pytest.mark.parametrize(
    ("task", "score"),
    [("labels", ct.InteractionScore), ("regression", lambda: ct.EllipsoidScore(ct.LearnedCovariance()))],
)
@pytest.mark.parametrize("own_generator", [False, True])
def test_training_is_the_same_with_and_without_it(task, score, own_generator):
    def train(*callbacks):
        pl.seed_everything(0)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        model, run = Busy(task), trainer(*callbacks, max_epochs=2, val_check_interval=2)
        run.fit(model, loader(DATA[task](64, 0), 16, shuffle=True, generator=generator), loader(DATA[task](99, 1)))
        return {
            "weights": {name: value.tolist() for name, value in model.state_dict().items()},
            "modes": [module.training for module in model.modules()],
            "side effects": (model.losses, model.steps, logged(run)["loss"], logged(run)["error"]),
            "random": (random.random(), np.random.rand(), float(torch.rand(()))),
        }

    conformal = ConformalCallback(score())
    assert train(conformal) == train()
    assert conformal.predictor.n_calibration == 99


def test_the_data_set_s_own_generators_do_not_advance():
    class Noisy(Subset):
        def __init__(self, data):
            super().__init__(data, range(len(data)))
            self.noise = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
            self.generator = torch.Generator().manual_seed(0)

        def __getitems__(self, rows):
            noise = sum(each.random() for each in self.noise) + torch.rand((), generator=self.generator)
            return [(x + noise, y, index) for x, y, index in super().__getitems__(rows)]

    def weights(*callbacks):
        model, train = Model(), Subset(Noisy(label_data(64, 0)), range(64))
        trainer(*callbacks, max_epochs=2).fit(model, loader(train, 16), loader(label_data(99, 1)))
        return model.linear.weight.tolist()

    assert weights(ConformalCallback(ct.InteractionScore())) == weights()


def test_no_batch_or_graph_is_kept():
    class Leaky(Model):
        def validation_step(self, batch, batch_idx):
            assert sum(each() is not None for each in storages) <= 2  # Those of the running loops.
            with torch.enable_grad():
                result = super().validation_step(batch, batch_idx)
            assert result["preds"].grad_fn is not None
            storages.append(weakref.ref(result["preds"].untyped_storage()))
            return result

    for score in (ct.EllipsoidScore(ct.PredictedCovariance("log_variance")), ct.EllipsoidScore()):
        storages, model = [], Leaky("regression")
        model.linear = torch.nn.Linear(4, 4)
        data = [regression_data(99, seed).tensors for seed in (0, 1)]
        loaders = [loader(TensorDataset(x, y[:, :4], index), 16) for x, y, index in data]
        trainer(ConformalCallback(score), inference_mode=False).fit(model, *loaders)
        assert len(storages) >= 7


class UnifiedModel(Steps, lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()


class PlainModel(Model):
    def __init__(self):
        super().__init__()


def test_the_unified_package_takes_it_bare_and_gives_the_same_calibration():
    thresholds = []
    for package, model in ((pl, Model("regression")), (lightning.pytorch, UnifiedModel())):
        model.task, conformal = "regression", ConformalCallback(ct.EllipsoidScore())
        run = package.Trainer(callbacks=conformal, accelerator="cpu", max_epochs=1, enable_progress_bar=False)
        run.fit(model, loader(regression_data(128, 0)), loader(regression_data(99, 1)))
        thresholds.append(run.test(model, loader(regression_data(50, 2)), ckpt_path="best")[0]["conformal/threshold"])
    assert thresholds[0] == thresholds[1]


CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  callbacks:
    - class_path: conformal_torch.callback.ConformalCallback
      init_args:
        score:
          class_path: conformal_torch.InteractionScore
          init_args: {phi: 2.0, weight: 1.0}
        alpha: [0.1, 0.2]
        path: conformal.safetensors
    - class_path: conformal_torch.callback.ConformalCallback
      init_args:
        score: conformal_torch.RecallPredictor
    - class_path: conformal_torch.callback.ConformalCallback
      init_args:
        score:
          class_path: conformal_torch.EllipsoidScore
          init_args:
            covariance: {class_path: conformal_torch.LocalCovariance, init_args: {neighbors: 20}}
        name: ellipsoids
        store_rows: true
"""


@pytest.mark.parametrize(("cli", "model"), [(LightningCLI, PlainModel), (UnifiedCLI, UnifiedModel)])
def test_it_is_built_from_yaml(cli, model):
    Path("config.yaml").write_text(CONFIG)
    built = cli(model, args=["--config", "config.yaml"], run=False, seed_everything_default=0)
    built.trainer.fit(built.model, loader(label_data(128, 0)), loader(label_data(99, 1)))
    assert {"conformal/coverage_0.2", "conformal_2/coverage", "ellipsoids/coverage"} <= set(logged(built.trainer))
    assert ct.load("conformal.safetensors").score.phi == 2


def test_two_callbacks_keep_their_own_state():
    def two():
        return ConformalCallback(ct.InteractionScore()), ConformalCallback(ct.InteractionScore(phi=2.0))

    first, second, saver = two(), two(), ModelCheckpoint("checkpoints")
    trainer(*first, saver).fit(Model(), loader(label_data(128, 0)), loader(label_data(99, 1)))
    (result,) = trainer(*second).test(Model(), loader(label_data(50, 2)), ckpt_path=saver.best_model_path)
    thresholds = [conformal.predictor.threshold() for conformal in first]
    assert thresholds[0] != thresholds[1]
    assert [result["conformal/threshold"], result["conformal_2/threshold"]] == pytest.approx(thresholds)


def test_two_callbacks_cannot_share_a_file():
    callbacks = [ConformalCallback(plain_score(), path=path) for path in ("a.safetensors", "./a.safetensors")]
    with pytest.raises(ValueError, match="same path"):
        trainer(*callbacks).validate(Model(), loader(label_data(99, 1)))


class Recorder(pl.Callback):
    """Keeps the last validation's outputs as the model gave them."""

    def on_validation_epoch_start(self, trainer, pl_module):
        self.batches = []

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.batches.append(outputs)

    def rows(self):
        return {key: torch.cat([batch[key] for batch in self.batches]).cpu().double() for key in self.batches[0]}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_low_precision_logits_are_scored_in_full_precision(precision):
    model, conformal, recorder = Model(), ConformalCallback(ct.InteractionScore(weight=0), alpha=0.05), Recorder()
    model.linear.weight.data *= 8  # Beyond 6.25, where a bfloat16 sigmoid is exactly 1.
    run = trainer(conformal, recorder, precision=precision)
    run.fit(model, loader(label_data(128, 0)), loader(label_data(599, 1)))
    rows = recorder.rows()
    losses = torch.nn.BCEWithLogitsLoss(reduction="none")(rows["preds"], rows["target"]).sum(dim=1)
    assert recorder.batches[0]["preds"].dtype == torch.bfloat16
    assert 6.25 < conformal.predictor.threshold(0.05) == pytest.approx(float(losses.sort().values[569]), rel=1e-6)
    assert logged(run)["conformal/calibration_rows"] == 599
    assert run.test(model, loader(label_data(600, 2)))[0]["conformal/coverage"] == pytest.approx(0.95, abs=0.04)


def test_regression_under_low_precision():
    train, calibration = loader(regression_data(128, 0)), loader(regression_data(99, 1))
    conformal, recorder = ConformalCallback(ct.EllipsoidScore(ct.LocalCovariance(20))), Recorder()
    trainer(conformal, recorder, precision="bf16-mixed").fit(Model("regression"), train, calibration)
    expected = ct.ConformalPredictor(conformal.predictor.score).calibrate(**recorder.rows())
    assert conformal.predictor.threshold() == expected.threshold()
    with pytest.raises(ValueError, match="targets were rounded"):
        trainer(conformal, precision="bf16-true").fit(Model("regression"), train, calibration)


def test_a_compiled_model_shares_its_calibration_with_the_plain_one():
    model, conformal, saver = Model("regression"), ConformalCallback(ct.EllipsoidScore()), ModelCheckpoint("saved")
    train, calibration = regression_data(128, 0), regression_data(128, 1)
    trainer(conformal, saver).fit(torch.compile(model, backend="aot_eager"), loader(train), loader(calibration))
    plain, fresh = Model("regression"), trainer(ConformalCallback(ct.EllipsoidScore()))
    (result,) = fresh.test(plain, loader(regression_data(64, 2)), ckpt_path=saver.best_model_path)
    expected = by_hand(ct.EllipsoidScore().fit(**outputs(plain, train)), plain, calibration)
    assert result["conformal/threshold"] == pytest.approx(expected.threshold(), rel=1e-5)


def test_a_calibration_from_inference_mode_serves_later_training_and_autograd():
    model, conformal = Model("regression"), ConformalCallback(ct.EllipsoidScore(ct.LearnedCovariance()), fit_loader=1)
    loaders = [loader(regression_data(99, seed)) for seed in (1, 2)]
    run = trainer(conformal, ModelCheckpoint("checkpoints"))
    run.validate(model, loaders)
    rows = outputs(model, regression_data(10, 3))
    assert conformal.predictor.p_value(**{**rows, "preds": model(rows["features"])}).shape == (10,)
    run.fit(model, loader(regression_data(64, 0)), loaders)
    assert run.test(model, loaders[0], ckpt_path="best")[0]["conformal/calibration_rows"] == 99


GPU_METHODS = {
    "labels": [ct.InteractionScore, ct.LearnedInteractionScore, ct.RecallPredictor, ct.BinaryRelevancePredictor],
    "regression": [
        ct.EllipsoidScore,
        lambda: ct.EllipsoidScore(ct.LocalCovariance(20)),
        lambda: ct.EllipsoidScore(ct.LearnedCovariance(), density=True),
        lambda: ct.CopulaScore(normalized=True),
    ],
}


@pytest.mark.parametrize("task", GPU_METHODS)
@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [
        ("cpu", "bf16-mixed"),
        pytest.param("cuda", "32-true", marks=pytest.mark.gpu),
        pytest.param("cuda", "bf16-mixed", marks=pytest.mark.gpu),
    ],
)
def test_a_calibration_made_on_a_device_holds_no_memory_there_and_serves_the_cpu(task, accelerator, precision):
    class Memory(pl.Callback):
        def on_validation_batch_end(self, *arguments):
            held.append(torch.cuda.memory_allocated() if accelerator == "cuda" else 0)

    held, recorder, model = [], Recorder(), Model(task, returns=["features", "index"])
    train, calibration, test = (loader(DATA[task](n, n), 32) for n in (128, 320, 96))
    callbacks = [
        ConformalCallback(make(), non_empty=not at, store_rows=True) for at, make in enumerate(GPU_METHODS[task])
    ]
    options = {"accelerator": accelerator, "devices": 1, "precision": precision, "num_sanity_val_steps": 0}
    run = trainer(*callbacks, Memory(), ModelCheckpoint("checkpoints"), **options)
    run.fit(model, train, calibration)
    assert max(held[2:]) == held[2]

    trainer(recorder, **options).validate(model, calibration, verbose=False)
    rows = {key: values for key, values in recorder.rows().items() if key != "index"}
    for predictor in (each.predictor for each in callbacks if each.predictor.n_calibration == 320):
        assert predictor.threshold() == pytest.approx(copy.copy(predictor).calibrate(**rows).threshold(), rel=1e-6)

    (there,) = run.test(model, test, ckpt_path="best", verbose=False)
    (here,) = trainer(*callbacks).test(model, test, verbose=False)
    for key in (key for key in there if key.endswith(("/coverage", "/threshold"))):
        assert here[key] == pytest.approx(there[key], abs=0.05)
    assert run.predict(model, test)[0]["conformal/region"].log_size().shape == (32,)
