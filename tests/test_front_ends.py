"""Every method, and a user's own score, rule and region, give the same numbers through every front end."""

import json
import math
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import TensorDataset

import conformal_torch as ct
from conformal_torch import methods
from conformal_torch.callback import ConformalCallback
from conformal_torch.cli import main
from conformal_torch.core.columns import AnswerOptions
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows
from conformal_torch.evaluation import tally
from conformal_torch.evaluation.measuring import measure
from conformal_torch.metrics import Coverage, CoverageBySize, LogVolume, SetSize
from tests.callback.models import loader, logged, trainer
from tests.methods import LABELS, METHODS, label_rows, regression_rows

ALPHA = 0.2


class Cubes(ct.Region):
    """Has only what the API page asks of a region."""

    def __init__(self, preds, threshold, scale):
        self.preds, self.threshold, self.scale = preds.double(), threshold, scale

    def contains(self, target):
        return (target - self.preds).abs().amax(dim=1) / self.scale <= self.threshold

    def log_size(self):
        return self.preds.shape[1] * (2 * self.threshold * self.scale).log()

    def bounds(self):
        reach = (self.threshold * self.scale)[:, None]
        return self.preds - reach, self.preds + reach


class CubeScore(ct.Score, kind="test_cube_score"):
    """The largest error, in units of the first feature."""

    needs_features = True

    def __init__(self, power=1.0):
        self.power, self.unit = power, None

    @property
    def is_fitted(self):
        return self.unit is not None

    def _fit(self, *, target, preds, features):
        self.unit = float((target.double() - preds.double()).abs().mean())

    def score(self, preds, target, *, features=None):
        return (target - preds.double()).abs().amax(dim=1) / self._scale(features)

    def region(self, preds, threshold, *, features=None):
        return Cubes(preds, threshold, self._scale(features))

    def _scale(self, features):
        return self.unit * features[:, 0].double() ** self.power

    def state(self):
        return {"power": self.power, "unit": self.unit}

    @classmethod
    def from_state(cls, state):
        score = cls(state["power"])
        score.unit = state["unit"]
        return score


@dataclass
class Margins(ct.Region):
    logits: torch.Tensor
    threshold: torch.Tensor

    def contains(self, target):
        return MarginScore().score(self.logits, target) <= self.threshold

    def log_size(self):
        return (self.logits.abs() <= self.threshold[:, None]).sum(dim=1).double() * math.log(2)

    def bounds(self):
        return self.logits > self.threshold[:, None], self.logits >= -self.threshold[:, None]


class MarginScore(ct.Score, kind="test_margin_score"):
    """The most confident wrong logit."""

    task, learns_from_preds, is_fitted = "labels", False, True

    def _fit(self, *, target, preds, features):
        pass

    def score(self, preds, target, *, features=None):
        return torch.where(target.bool(), -preds, preds).amax(dim=1).clamp(min=0).double()

    def region(self, preds, threshold, *, features=None):
        return Margins(preds.double(), threshold)

    def state(self):
        return {}

    @classmethod
    def from_state(cls, state):
        return cls()


class CautiousRule(ct.Predictor, kind="test_cautious_rule"):
    """Goes two ranks beyond split conformal prediction."""

    def _threshold_of(self, arranged, alpha):
        return arranged[min(math.ceil((len(arranged) + 1) * (1 - alpha)) + 2, len(arranged)) - 1]


def fitted_cubes():
    rows = regression_rows(80, 0)
    return CubeScore().fit(preds=rows.preds, target=rows.target, features=rows.features)


def calibrated(predictor, rows):
    return predictor.calibrate(rows.preds, rows.target, features=rows.features)


CASES = {name: (each.rows, each.calibrated) for name, each in METHODS.items() if not each.is_cross} | {
    "own_score": (regression_rows, lambda rows: calibrated(ct.ConformalPredictor(fitted_cubes()), rows)),
    "own_label_score": (label_rows, lambda rows: calibrated(ct.ConformalPredictor(MarginScore()), rows)),
    "own_rule": (regression_rows, lambda rows: calibrated(CautiousRule(fitted_cubes()), rows)),
    "own_rule_of_sets": (label_rows, lambda rows: calibrated(CautiousRule(METHODS["interaction"].score), rows)),
    "own_rule_of_local_ellipsoids": (
        regression_rows,
        lambda rows: calibrated(CautiousRule(METHODS["local_ellipsoid"].score), rows),
    ),
}


class Replay(pl.LightningModule):
    def validation_step(self, batch, batch_idx):
        return dict(zip(("preds", "target", "features"), batch, strict=True))

    test_step = validation_step


def batches(rows):
    return loader(TensorDataset(rows.preds, rows.target, rows.features), 16)


def write_table(path, rows):
    """The outputs are in list columns, which a calibration without names takes too."""
    are_labels = rows.target.dtype == torch.bool
    outputs = {"logits" if are_labels else "preds": rows.preds.tolist()}
    truth = {"labels": rows.target.int().tolist()} if are_labels else {"target": rows.target.tolist()}
    pq.write_table(pa.table(outputs | truth | ({} if are_labels else {"features": rows.features.tolist()})), path)


def command(capsys, line):
    capsys.readouterr()
    status, output = main(line.split()), capsys.readouterr()
    assert status == 0, output.err
    return output.out


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert actual == (pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("non_empty", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_all_front_ends_give_the_same_numbers(name, non_empty, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_rows, calibrate = CASES[name]
    calibration, rows = make_rows(99, 2), make_rows(60, 3)
    calibrate(calibration).save("conformal.safetensors", store_rows=True)
    predictor, options = ct.load("conformal.safetensors"), {"alpha": ALPHA, "non_empty": non_empty}
    result = ct.evaluate(predictor, rows.preds, rows.target, features=rows.features, **options)

    region = predictor.predict(rows.preds, features=rows.features, **options)
    value, weight = region.promise.outcomes(region, rows.target)
    sizes = region.promise.size(region).log_size.exp()
    assert result.coverage == pytest.approx(float((value * weight).sum() / weight.sum()), nan_ok=True)
    assert (result.size.mean, result.size.median) == pytest.approx((float(sizes.mean()), float(sizes.quantile(0.5))))

    assert float(Coverage()(region, rows.target)) == pytest.approx(result.coverage, nan_ok=True)
    assert float(LogVolume()(region)) == pytest.approx(result.size.mean_log)
    by_size = CoverageBySize()(region, rows.target)
    assert by_size[~by_size.isnan()].tolist() == pytest.approx([band.coverage for band in result.by_size])
    if predictor.score.task == "labels":
        assert float(SetSize("median")(region)) == result.size.median

    runner = trainer(ConformalCallback(predictor, **options))
    runner.validate(Replay(), batches(calibration), verbose=False)
    runner.test(Replay(), batches(rows), verbose=False)
    found = [logged(runner).get(f"conformal/{key}", math.nan) for key in ("coverage", "median_size", "log_size")]
    assert found == pytest.approx([result.coverage, result.size.median, result.size.mean_log], rel=1e-5, nan_ok=True)

    write_table("test.parquet", rows)
    flags = f"--data test.parquet --alpha {ALPHA} --shard-rows 16 {'--non-empty' * non_empty}"
    printed = json.loads(command(capsys, f"evaluate --json {flags}"))
    assert_close(printed, result.to_dict() | {"data": "test.parquet"})
    assert len(command(capsys, f"predict {flags}").splitlines()) == len(rows)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("own")][:4])
def test_a_users_own_method_gets_the_report_and_every_format(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_rows, calibrate = CASES[name]
    predictor, rows = calibrate(make_rows(99, 2)), make_rows(60, 3)
    predictor.save("conformal.safetensors", store_rows=True)
    write_table("test.parquet", rows)
    command(capsys, "evaluate --data test.parquet --report report.html")
    covered = int(predictor.predict(rows.preds, features=rows.features).contains(rows.target).sum())
    assert f"<b>{covered} of 60</b>" in (tmp_path / "report.html").read_text()
    for suffix in ("csv", "parquet", "txt"):
        command(capsys, f"predict --data test.parquet -o out.{suffix}")
    assert pq.read_table("out.parquet").num_rows == len((tmp_path / "out.csv").read_text().splitlines()) - 1 == 60


def test_one_registry_line_gives_a_method_its_name_its_flags_and_its_advice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        methods.SCORES, "cube", methods.Method(CubeScore, "regression", (methods.Flag("power", "", float),))
    )
    monkeypatch.setitem(methods.RULES, "cautious", methods.Method(CautiousRule))
    fitting, calibration = regression_rows(80, 0), regression_rows(99, 2)
    write_table("fit.parquet", fitting)
    write_table("calibration.parquet", calibration)
    flags = "--rule cautious --score cube --power 0.5"
    command(capsys, f"calibrate --data calibration.parquet --fit fit.parquet {flags}")
    score = CubeScore(0.5).fit(preds=fitting.preds, target=fitting.target)
    stored = ct.load("conformal.safetensors")
    assert stored.threshold() == pytest.approx(calibrated(CautiousRule(score), calibration).threshold())
    assert (methods.command_flags(stored), repr(stored.score)) == (flags.split(), "CubeScore(power=0.5)")


def test_a_recall_list_is_as_large_as_its_number_of_labels():
    predictor, rows = METHODS["recall"].calibrated(label_rows(99, 2)), label_rows(61, 3)
    listed = predictor.predict(rows.preds).possible
    result = ct.evaluate(predictor, rows.preds, rows.target)
    assert (result.size.unit, result.size.median) == ("labels", listed.sum(dim=1).median())
    found = {name: float(listed[rows.target[:, at], at].double().mean()) for at, name in enumerate(LABELS)}
    assert {each.name: each.coverage for each in result.by_label} == pytest.approx(found)


def test_cross_conformal_prediction_is_evaluated_from_python():
    method = METHODS["cross_interaction"]
    predictor, rows = method.calibrated(method.rows(99, 2)), method.rows(30, 3)
    expected = method.predict(predictor, rows).contains(rows.target).double().mean()
    assert ct.evaluate(predictor, method.preds(rows), rows.target).coverage == pytest.approx(float(expected))


def test_a_notebook_shows_the_report_and_names_stay_text(tmp_path):
    score = ct.InteractionScore(mu=torch.zeros(5, 5), label_names=["<script>", *LABELS[1:]])
    rows = label_rows(60, 3)
    result = ct.evaluate(calibrated(ct.ConformalPredictor(score), label_rows(99, 2)), rows.preds, rows.target)
    result.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page + result._repr_html_()
    assert f"{result.coverage:.1%}" in result._repr_html_() and f"{result.coverage:.1%}" in repr(result)


def test_rounded_sizes_do_not_depend_on_how_the_rows_were_batched(monkeypatch):
    monkeypatch.setattr(tally, "_MOST_SIZES", 50)
    predictor, rows = CASES["own_score"][1](regression_rows(99, 2)), regression_rows(200, 3)
    request, results = Request(predictor, ALPHA, False, AnswerOptions(["x", "y", "z"])), []
    for size in (7, 60, 200):
        total = tally.Tally()
        for index in torch.arange(len(rows)).split(size):
            part = measure(request, Rows(keys=index, **vars(rows[index])), with_examples=False)
            total.merge(tally.Tally.from_json(json.loads(json.dumps(part.to_json()))))
        results.append(total.result(predictor, ALPHA, request.options.names).to_dict())
    assert_close(results[:2], results[1:])
    sizes = predictor.predict(rows.preds, alpha=ALPHA, features=rows.features).log_size().exp()
    assert results[0]["size"]["median"] == pytest.approx(float(sizes.quantile(0.5)), rel=5e-4)
