"""What every rank of a launch runs. Starting ranks costs far more than these do, so each launch runs them all.

A scenario takes the Trainer's options, and returns JSON that must be the same on all ranks and in a single process.
"""

import math

import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from torchmetrics import MetricCollection

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from conformal_torch.metrics import Coverage, CoverageByGroup, CoverageBySize, LogVolume, SetSize
from conformal_torch.weights import check_weights
from tests.callback.models import (
    DATA,
    Model,
    groups_of,
    label_data,
    loader,
    logged,
    plain_score,
    regression_data,
    trainer,
)


class Still(Model):
    """Does not learn, because the number of ranks would change its steps."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def own_rows(n):
    """Unequal shares, of which the first rank's is empty."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return range(n)
    edges = [0, *(n * rank**2 // (dist.get_world_size() - 1) ** 2 for rank in range(dist.get_world_size()))]
    return range(*edges[dist.get_rank() : dist.get_rank() + 2])


class Stream(IterableDataset):
    def __init__(self, data, sharded=False):
        self.data, self.sharded = data, sharded

    def __iter__(self):
        return (self.data[row] for row in (own_rows if self.sharded else range)(len(self.data)))


def outcome(conformal, run, alpha=0.1):
    predictor = conformal.predictor
    return {"rows": predictor.n_calibration, "threshold": predictor.threshold(alpha), **logged(run)}


def whole_run(task, score, returns=("features",), **settings):
    def scenario(options):
        model, conformal = Still(task, returns), ConformalCallback(score(), size_rows=300, store_rows=True, **settings)
        run = trainer(conformal, ModelCheckpoint(monitor="conformal/coverage"), **options)
        validation = [loader(DATA[task](n, n)) for n in (499, 101, 203)[: 1 + len(settings)]]
        run.fit(model, loader(DATA[task](205, 0), shuffle=True), validation)
        result = outcome(conformal, run)
        fresh = trainer(ConformalCallback(score()), **options)
        path = run.strategy.broadcast(run.checkpoint_callback.best_model_path)
        result["test"] = fresh.test(model, loader(DATA[task](151, 3)), ckpt_path=path, verbose=False)[0]
        result["predicted"] = float(fresh.predict(model, loader(DATA[task](7, 4)))[0]["conformal/region"].threshold[0])
        return result | {"predicted": 0} if "groups" in returns else result

    return scenario


def mu_has_the_labels_of_all_ranks(options):
    train, conformal = label_data(7, 0), ConformalCallback(ct.InteractionScore())
    train.tensors[1][:] = torch.eye(5)[[0, 1, 2, 3, 4, 0, 1]] + torch.eye(5)[[1, 2, 3, 4, 0, 2, 3]]
    trainer(conformal, **options).fit(Still(), loader(train), loader(label_data(20, 1)))
    return conformal.predictor.score.mu.triu().nonzero().tolist()


def validation(rows, returns=(), score=plain_score, alpha=0.1, **more_options):
    def scenario(options):
        model, conformal = Model(returns=returns), ConformalCallback(score(), alpha)
        model.allow_zero_length_dataloader_with_multiple_devices = True
        run = trainer(conformal, **options, **more_options)
        run.validate(model, rows(), verbose=False)
        return outcome(conformal, run, alpha) | {"test": run.test(model, rows(), verbose=False)[0]}

    return scenario


def two_callbacks_and_empty_ranks(options):
    model = Model(returns=["index"])
    model.allow_zero_length_dataloader_with_multiple_devices = True
    callbacks = [ConformalCallback(plain_score(), calibration_loader=at) for at in (0, 1)]
    run, result = trainer(*callbacks, use_distributed_sampler=False, **options), {}
    for name, other in (("no batch at all", own_subset()), ("none in the first loader", loader(ROWS))):
        result[name] = run.validate(model, [own_subset(), other], verbose=False)[0]
    return result | {"test": run.test(model, own_subset(), verbose=False)[0]}


def a_step_that_gathers(options):
    class Gathering(Still):
        def validation_step(self, batch, batch_idx):
            self.all_gather(batch[1])
            return super().validation_step(batch, batch_idx)

    conformal = ConformalCallback(ct.EllipsoidScore())
    run = trainer(conformal, **options)
    run.fit(Gathering("regression"), loader(regression_data(97, 0), 16), loader(regression_data(99, 1)))
    return outcome(conformal, run)


def a_step_that_leaves_rows_out(options):
    class Filtering(Model):
        def validation_step(self, batch, batch_idx):
            return super().validation_step([column[batch[2] % 5 != 1] for column in batch], batch_idx)

    trainer(ConformalCallback(plain_score()), **options).validate(Filtering(), loader(ROWS), verbose=False)


def own_subset():
    return loader(Subset(ROWS, own_rows(499)))


def shuffled_by_each_rank():
    seed = dist.get_rank() if dist.is_initialized() else 0
    return loader(ROWS, sampler=SubsetRandomSampler(range(499), generator=torch.Generator().manual_seed(seed)))


def one_bad_row():
    data = label_data(499, 1)
    data.tensors[0][301] = math.nan
    return loader(data)


def stale_weights(options):
    model, run = Model(), trainer(ConformalCallback(plain_score()), **options)
    run.validate(model, loader(ROWS), verbose=False)
    model.linear.bias.data += 1
    run.test(model, loader(ROWS), verbose=False)


def training_targets(options):
    x, y, index = (train := regression_data(200, 0)).tensors
    run = trainer(ConformalCallback(ct.EllipsoidScore(), fit_loader=1), **options)
    run.fit(Still("regression"), loader(train), [loader(TensorDataset(x + 0.01, y, index)), loader(ROWS)])


def changed_outputs(options):
    class Scaling(Model):
        def validation_step(self, batch, batch_idx):
            return {"preds": 2 * self(batch[0]), "target": batch[1]}

    model, conformal = Scaling(), ConformalCallback(plain_score())
    trainer(conformal, **options).fit(model, loader(label_data(64, 0)), loader(ROWS))
    ct.run_model(conformal.predictor, model, ROWS.tensors[0])


def recalibration(options):
    model, conformal = Still("regression"), ConformalCallback(ct.EllipsoidScore(), path="best.safetensors")
    run, chose = trainer(conformal, ModelCheckpoint(), **options), loader(regression_data(101, 1))
    run.fit(model, loader(regression_data(64, 0)), chose)
    conformal.recalibrate(run, model, loader(regression_data(499, 2)), fit_loader=chose)
    return outcome(conformal, run) | {"saved": ct.load("best.safetensors").threshold()}


def sharded_weights(options):
    class Sharded(Still):
        def configure_model(self):
            if self.device_mesh is not None:
                fully_shard(self.linear, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    if "devices" in options:
        options = {**options, "strategy": ModelParallelStrategy(options["devices"], tensor_parallel_size=1)}
    conformal = ConformalCallback(ct.EllipsoidScore(), fit_loader=1)
    run = trainer(conformal, inference_mode=False, **options)
    run.fit(Sharded("regression"), loader(regression_data(64, 0)), [loader(regression_data(n, n)) for n in (499, 101)])
    check_weights(conformal.predictor, Still())
    return outcome(conformal, run)


def metrics(padded):
    class Measured(Model):
        def __init__(self):
            super().__init__()
            kinds = (Coverage, CoverageByGroup, CoverageBySize, SetSize, LogVolume)
            self.metrics = MetricCollection([kind() for kind in kinds])

        def validation_step(self, batch, batch_idx):
            x, y, index = batch
            region = plain_score().region(self(x), 2.5)
            self.metrics.update(region, y, groups=groups_of(x), index=index if padded else None)

        def on_validation_epoch_end(self):
            self.result = {key: value.nan_to_num().tolist() for key, value in self.metrics.compute().items()}

    def scenario(options):
        model = Measured()
        trainer(**options).validate(model, loader(ROWS if padded else Stream(ROWS, sharded=True)), verbose=False)
        return model.result

    return scenario


ROWS = label_data(499, 1)
AGREEING = {
    "labels": whole_run("labels", ct.InteractionScore),
    "learned labels": whole_run("labels", ct.LearnedInteractionScore),
    "recall by group": whole_run("labels", ct.RecallPredictor, ["groups"]),
    "local ellipsoids": whole_run("regression", lambda: ct.EllipsoidScore(ct.LocalCovariance(20))),
    "boxes with roles": whole_run("regression", ct.CopulaScore, fit_loader=1, evaluation_loader=2),
    "mu": mu_has_the_labels_of_all_ranks,
    "recalibration": recalibration,
    "only padding on a rank": validation(lambda: loader(label_data(1, 1)), alpha=0.5),
    "uneven stream": validation(lambda: loader(Stream(ROWS, sharded=True)), ["index"]),
    "unsharded stream": validation(lambda: loader(Stream(ROWS)), ["index"]),
    "loader of length 0": validation(own_subset, ["index"], use_distributed_sampler=False),
    "unsharded loader": validation(lambda: loader(ROWS), ["index"], use_distributed_sampler=False),
    "random samplers, all rows": validation(shuffled_by_each_rank, ["index"], use_distributed_sampler=False),
    "two callbacks and empty ranks": two_callbacks_and_empty_ranks,
    "a step that gathers": a_step_that_gathers,
    "metrics with padding": metrics(padded=True),
    "metrics with an empty rank": metrics(padded=False),
    "sharded weights": sharded_weights,
}
FAILING = {
    "stream without index": (validation(lambda: loader(Stream(ROWS))), 'ValueError: .*add "index"'),
    "unsharded without index": (
        validation(lambda: loader(ROWS), use_distributed_sampler=False),
        'ValueError: .*add "index"',
    ),
    "random samplers": (validation(shuffled_by_each_rank), "ValueError: .*different orders"),
    "rows left out": (a_step_that_leaves_rows_out, 'ValueError: .*add "index"'),
    "one bad row": (validation(one_bad_row), "ValueError: .*NaN"),
    "random samplers with index": (validation(shuffled_by_each_rank, ["index"]), "ValueError: .*different orders"),
    "training targets": (training_targets, "ValueError: .*targets of training rows"),
    "changed outputs": (changed_outputs, "ValueError: validation_step changed the outputs"),
    "stale weights": (stale_weights, "StaleCalibrationError: .*other weights"),
}


def run_all(options, names=(*FAILING, *AGREEING)):
    """The failing ones come first, which shows that the ranks are still in step afterwards."""
    scenarios = {name: run for name, (run, _) in FAILING.items()} | AGREEING
    results = {}
    for name in names:
        try:
            results[name] = scenarios[name](options)
        except ValueError as error:
            results[name] = f"{type(error).__name__}: {error}"
    return results
