import math

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

import conformal_torch as ct
from conformal_torch.evaluation.sizes import SizeDistribution
from conformal_torch.metrics import Coverage, CoverageByGroup, CoverageBySize, LogVolume, SetSize
from tests.callback.models import Model, by_hand, groups_of, label_data, loader, logged, outputs, plain_score, trainer

DATA = label_data(700, 0)
ROWS, GROUPS = outputs(Model(), DATA), np.array(groups_of(DATA.tensors[0]))
THRESHOLD = 2.2

EVERY_COMBINATION = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 5)
LOSS = torch.nn.BCEWithLogitsLoss(reduction="none")
COUNTS = sum(LOSS(ROWS["preds"], each.expand(700, 5)).sum(dim=1) <= THRESHOLD for each in EVERY_COMBINATION).numpy()
COVERED = (LOSS(ROWS["preds"], ROWS["target"]).sum(dim=1) <= THRESHOLD).numpy()
SIZE_BIN = np.array([(count > COUNTS).sum() * 3 // 700 for count in COUNTS])

BY_BRUTE_FORCE = {
    "coverage": (Coverage, COVERED.mean()),
    "by group": (CoverageByGroup, {group: COVERED[group == GROUPS].mean() for group in ("high", "low")}),
    "by size": (lambda: CoverageBySize(3), [COVERED[at == SIZE_BIN].mean() for at in range(3)]),
    "set size": (
        SetSize,
        {"mean": COUNTS.mean(), "median": np.median(COUNTS), "empty": (COUNTS == 0).mean(), "cut_short": 0},
    ),
    "log volume": (LogVolume, np.log(COUNTS[COUNTS > 0]).mean()),
    "median log volume": (lambda: LogVolume("median"), np.log(np.median(COUNTS))),
}


def feed(update, metric, rows, **more):
    more |= {"groups": GROUPS[rows.numpy()]} if isinstance(metric, CoverageByGroup) else {}
    return update(plain_score().region(ROWS["preds"][rows], THRESHOLD), ROWS["target"][rows], **more)


def plain(value):
    return {key: float(each) for key, each in value.items()} if isinstance(value, dict) else value.tolist()


@pytest.mark.parametrize("name", BY_BRUTE_FORCE)
def test_each_metric_equals_brute_force_however_it_is_fed(name):
    make, expected = BY_BRUTE_FORCE[name]
    metric, everything = make().to(torch.bfloat16), torch.arange(700)
    metric.set_dtype(torch.bfloat16)
    for at, rows in enumerate([everything[:0], *everything.split(97)]):
        with torch.inference_mode(at % 3 == 1):
            feed(metric if at % 2 else metric.update, metric, rows)
    assert plain(metric.compute()) == pytest.approx(expected)

    metric.reset()
    for rows in (everything[:500], everything[300:]):
        feed(metric.update, metric, rows, index=[f"row {row}" for row in rows.tolist()])
    assert plain(metric.compute()) == pytest.approx(expected)
    assert plain(feed(metric.clone(), metric, everything)) == pytest.approx(expected)


def test_an_index_names_the_same_rows_in_any_container():
    metric, rows = Coverage(), torch.arange(700)
    for index in (rows, rows.numpy(), rows.tolist(), list(rows)):
        feed(metric.update, metric, rows[:300], index=index[:300])
    feed(metric.update, metric, rows[300:], index=rows[300:])
    assert float(metric.compute()) == pytest.approx(COVERED.mean())


def test_a_collection_keeps_metrics_apart_that_agree_on_the_first_batch():
    metrics = {"coverage": Coverage(), "by_size": CoverageBySize(1), "by_group": CoverageByGroup()}
    collection = MetricCollection({**metrics, "mean": SetSize("mean"), "log": LogVolume()})
    preds, target = torch.full((10, 5), 9.0), torch.ones(10, 5)
    for truth in (target, *[1 - target] * 4):
        collection.update(region=plain_score().region(preds, 1.0), target=truth, groups=["all"] * 10)
    found = {key: float(value) for key, value in collection.compute().items()}
    assert found == pytest.approx({"coverage": 0.2, "by_size": 0.2, "all": 0.2, "mean": 1, "log": 0})


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_metrics_inside_a_module(precision):
    class Measured(Model):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection({"coverage": Coverage(), "size": SetSize("mean"), "log": LogVolume()})

        def validation_step(self, batch, batch_idx):
            region = predictor.predict(self(batch[0]))
            covered.append(region.contains(batch[1]))
            self.metrics.update(region, batch[1])
            self.log_dict(self.metrics)

    predictor, model = by_hand(plain_score(), Model(), label_data(199, 1)), Measured()
    run = trainer(precision=precision, num_sanity_val_steps=0)
    for use in (run.validate, lambda model, rows: run.fit(model, rows, rows), run.validate):
        covered = []
        use(model, loader(DATA, 100))
        assert logged(run)["coverage"] == pytest.approx(float(torch.cat(covered).double().mean()))


def test_sets_too_large_to_count_are_flagged():
    size = SetSize()(ct.InteractionScore(mu=torch.zeros(60, 60)).region(torch.zeros(2, 60) + 0.1, 41.7))
    assert size["cut_short"] == 1
    assert 2.0**55 < size["median"] <= 2.0**60


def test_a_median_of_more_rows_than_torch_quantile_takes():
    logs = torch.arange(2**24 + 2, dtype=torch.float64)
    assert SizeDistribution.of_rows(logs, logs >= 0).summary("volume").log_median == 2**23 + 0.5


def test_log_volume_of_circles_and_coverage_with_missing_targets():
    score = ct.EllipsoidScore(ct.PredictedCovariance("std"), drop_missing=True)
    circles = score.region(torch.zeros(3, 2), 1.0, features=torch.tensor([[1.0], [2.0], [4.0]]).expand(3, 2))
    assert float(LogVolume()(circles)) == pytest.approx(math.log(math.pi * 4))
    assert float(Coverage()(circles, [[1.5, 0], [1.5, 0], [math.nan, 0]])) == 0.5


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"region must be the result of predictor\.predict"):
        Coverage().update(ROWS["preds"], ROWS["target"])
    with pytest.raises(ValueError, match="statistic must be one of"):
        SetSize("average")
    with pytest.raises(ValueError, match="bins must be"):
        CoverageBySize(0)
    with pytest.raises(ValueError, match="index has 1 entries, but there are 700 rows"):
        feed(Coverage().update, None, torch.arange(700), index=[0])
