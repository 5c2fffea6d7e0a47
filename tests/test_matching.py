"""Whatever has names or an index is matched by them, and other libraries' containers give the plain result."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import conformal_torch as ct
from conformal_torch.metrics import Coverage
from tests.named_rows import NAMED_ROWS

NAMES, FEATURES = ["price", "weight", "depth"], ["age", "size"]


def numbers(n, seed):
    rng = np.random.default_rng(seed)
    preds, features = rng.normal(size=(n, 3)), rng.normal(size=(n, 2)) * [1, 9]
    return preds, preds + rng.normal(size=(n, 3)) * [100, 1, 0.01], features


def frames(n, seed):
    index = pd.Index([f"r{at}" for at in range(n)])
    columns = ([f"pred_{name}" for name in NAMES], [f"{name}_true" for name in NAMES], FEATURES)
    return [pd.DataFrame(each, index, names) for each, names in zip(numbers(n, seed), columns, strict=True)]


def local(fit, calibration):
    score = ct.EllipsoidScore(ct.LocalCovariance()).fit(preds=fit[0], target=fit[1], features=fit[2])
    return ct.ConformalPredictor(score).calibrate(calibration[0], calibration[1], features=calibration[2])


def scrambled(frame, seed):
    return frame.sample(frac=1, random_state=seed).iloc[:, ::-1]


def test_frames_in_any_order_give_the_result_of_the_arrays(tmp_path):
    plain = local(numbers(80, 0), numbers(60, 1))
    named = local(frames(80, 0), [scrambled(frame, seed) for seed, frame in enumerate(frames(60, 1))])
    assert named.threshold() == plain.threshold()
    named.save(tmp_path / "c.safetensors", store_rows=True)
    named = ct.load(tmp_path / "c.safetensors")
    assert (named.output_names, named.feature_names) == (NAMES, FEATURES)

    (preds, target, features), arrays = frames(50, 2), numbers(50, 2)
    expected = plain.predict(arrays[0], features=arrays[2], alpha=0.5)
    wider = scrambled(features, 3).assign(note="text")
    regions = named.predict(preds.iloc[:, ::-1], features=wider, alpha=0.5)
    assert torch.equal(regions.bounds()[1], expected.bounds()[1])
    assert torch.equal(regions.contains(scrambled(target, 4)), expected.contains(arrays[1]))
    assert torch.equal(regions[10:20].contains(scrambled(target, 4)), expected.contains(arrays[1])[10:20])
    assert Coverage()(regions, scrambled(target, 5)) == expected.contains(arrays[1]).double().mean()
    assert torch.equal(regions.project({"depth": 3, "price": 1, "weight": 2})[1], expected.project([1, 2, 3])[1])
    clipped = regions.clip(pd.Series({"depth": -np.inf, "price": 0, "weight": -np.inf}))
    assert torch.equal(clipped.bounds()[0], expected.clip([0, -np.inf, -np.inf]).bounds()[0])
    result = ct.evaluate(named, preds, scrambled(target, 6), features=wider, alpha=0.5)
    assert result.coverage == pytest.approx(float(expected.contains(arrays[1]).double().mean()))


@pytest.mark.parametrize("form", NAMED_ROWS)
def test_named_rows_are_matched_as_a_frame_is(form):
    make, plain = NAMED_ROWS[form], local(numbers(80, 0), numbers(60, 1))
    named = local(list(map(make, frames(80, 0))), [make(frame.iloc[:, ::-1]) for frame in frames(60, 1)])
    assert (named.threshold(), named.output_names, named.feature_names) == (plain.threshold(), NAMES, FEATURES)

    (preds, target, features), arrays = (frame.iloc[:, ::-1] for frame in frames(20, 2)), numbers(20, 2)
    preds, target, features = make(preds), make(target), make(features.assign(note="text"))
    expected, regions = plain.predict(arrays[0], features=arrays[2]), named.predict(preds, features=features)
    assert torch.equal(regions.bounds()[1], expected.bounds()[1])
    assert torch.equal(regions.contains(target), expected.contains(arrays[1]))
    assert named.predict([preds[:10], preds[10:]], features=features).center.tolist() == arrays[0].tolist()
    one = named.predict(preds[3], features=features[3])
    assert one.center.tolist() == arrays[0][3:4].tolist()
    assert torch.equal(one.contains(target[3]), expected.contains(arrays[1])[3:4])
    (weights,) = make(pd.DataFrame({"depth": [3.0], "price": [1.0], "weight": [2.0]}))
    assert torch.equal(regions.project(weights)[1], expected.project([1, 2, 3])[1])


@pytest.mark.parametrize("form", ["Series", "tuples with the index"])
def test_named_rows_keep_their_index(form):
    predictor, (preds, target, features) = local(frames(80, 0), frames(60, 1)), frames(50, 2)
    found = predictor.p_value(preds, NAMED_ROWS[form](scrambled(target, 0)), features=features)
    assert torch.equal(found, predictor.p_value(preds, target, features=features))


@pytest.mark.parametrize("form", ["Series", "named tuples"])
def test_named_rows_are_matched_for_each_of_several_models(form):
    make, (preds, target, _), fit = NAMED_ROWS[form], frames(60, 1), frames(40, 0)
    score, folds = ct.EllipsoidScore().fit(preds=fit[0], target=fit[1]), np.arange(60) % 2
    expected = ct.CrossConformalPredictor(score).calibrate(preds, target, folds=folds).p_value([preds] * 2, target)
    rows = make(preds.iloc[:, ::-1])
    predictor = ct.CrossConformalPredictor(score).calibrate(rows, target, folds=folds)
    assert torch.equal(predictor.p_value([rows] * 2, target), expected)


def test_rows_whose_names_are_lost_or_incomplete_are_refused():
    frame = pd.DataFrame({"air temp": [1.0, 2.0], "wind speed": [3.0, 4.0]})
    for rows, cause in (
        (list(frame.itertuples(index=False)), "pass the data frame itself"),
        ([[1.0, 3.0], frame.iloc[1]], "others have none"),
        ([frame.iloc[0], frame.iloc[1].rename({"air temp": "rain"})], "different keys"),
    ):
        with pytest.raises(ValueError, match=cause):
            ct.EllipsoidScore().fit(preds=rows, target=frame)


def test_series_that_are_batches_of_one_column_stay_batches():
    preds, target, _ = (frame.iloc[:, 0] for frame in frames(60, 0))
    score = ct.EllipsoidScore().fit(preds=preds, target=target)
    assert torch.equal(score.score(preds, [target[:30], target[30:]]), score.score(preds, target))


def test_groups_follow_their_index():
    (preds, target, _), score = (
        frames(60, 1),
        ct.EllipsoidScore().fit(preds=numbers(40, 0)[0], target=numbers(40, 0)[1]),
    )
    groups = pd.Series(["a"] * 30 + ["b"] * 30, preds.index)
    found = [ct.ConformalPredictor(score).calibrate(preds, target, groups=each) for each in (groups, groups[::-1])]
    assert found[0].threshold(group="a") == found[1].threshold(group="a") != found[0].threshold(group="b")


def test_an_index_that_only_counts_pairs_by_position_and_another_is_refused():
    predictor, (preds, target, features) = local(frames(80, 0), frames(60, 1)), frames(50, 2)
    expected = predictor.p_value(preds, target, features=features)
    assert torch.equal(predictor.p_value(preds.reset_index(drop=True), target, features=features), expected)
    with pytest.raises(ValueError, match="index of target does not match"):
        predictor.p_value(preds, target.rename(index=str.upper), features=features)


def test_a_shuffled_index_beside_one_that_counts_is_settled_by_the_values_or_refused():
    rng = np.random.default_rng(0)
    preds = pd.DataFrame(rng.normal(size=(300, 2)) * 9, columns=["forecast_a", "forecast_b"])
    truth = pd.DataFrame(preds.to_numpy() + rng.normal(size=(300, 2)), columns=["a", "b"])
    score, shuffled = (
        ct.EllipsoidScore().fit(preds=np.zeros((50, 2)), target=rng.normal(size=(50, 2))),
        scrambled(truth, 0),
    )
    expected = ct.ConformalPredictor(score).calibrate(preds.to_numpy(), truth.to_numpy()).threshold()
    rebuilt = preds.loc[shuffled.index].reset_index(drop=True)
    for each in (preds, rebuilt):
        assert ct.ConformalPredictor(score).calibrate(each, shuffled).threshold() == expected
    with pytest.raises(ValueError, match="by index or by position"):
        ct.ConformalPredictor(score).calibrate(preds, truth, groups=pd.Series("x", shuffled.index))


def test_a_name_that_says_something_else_is_refused():
    errors = pd.DataFrame({"pred_a": np.arange(40.0)})
    predictor = ct.ConformalPredictor(ct.EllipsoidScore().fit(preds=errors * 0, target=errors)).calibrate_scores(
        [1] * 9
    )
    with pytest.raises(ValueError, match="lacks 'a' and adds 'pred_b'"):
        predictor.predict(pd.DataFrame({"pred_b": [1.0]}))
    with pytest.raises(ValueError, match="hold probabilities"):
        ct.InteractionScore(mu=np.zeros((2, 2))).region(pd.DataFrame({"prob_a": [0.2], "prob_b": [0.9]}), 1.0)


def test_true_values_under_other_names_keep_their_first_order():
    preds, target, features = frames(60, 1)
    target.columns = ["euros", "grams", "metres"]
    predictor = local(numbers(80, 0), (preds, target, features))
    found = [predictor.p_value(preds, each, features=features) for each in (target, target.iloc[:, ::-1])]
    assert torch.equal(*found)


def test_named_columns_are_refused_until_the_calibration_has_names():
    predictor, (preds, _, features) = local(numbers(80, 0), numbers(60, 1)), frames(5, 2)
    with pytest.raises(ValueError, match="output_names"):
        predictor.predict(preds, features=features.to_numpy())
    predictor.output_names = NAMES
    with pytest.raises(ValueError, match="feature_names"):
        predictor.predict(preds, features=features)
    predictor.feature_names = FEATURES
    assert predictor.predict(preds.iloc[:, ::-1], features=features).center.tolist() == preds.to_numpy().tolist()
    with pytest.raises(ValueError, match="lacks 'depth' and adds 'pred_height'"):
        predictor.predict(preds.rename(columns={"pred_depth": "pred_height"}), features=features)


RNG = np.random.default_rng(0)
P = RNG.uniform(size=(40, 3))
Y = (RNG.uniform(size=(40, 3)) < P).astype(int)
BY_LABEL = [np.c_[1 - column, column] for column in P.T]
BY_NAME = {"c": P[:, 2], "a": P[:, 0], "b": P[:, 1]}
CONTAINERS = {
    "one array a label": BY_LABEL,
    "the same as lists": [each.tolist() for each in BY_LABEL],
    "the same stacked": np.stack(BY_LABEL, axis=1),
    "the same stacked by NumPy": np.array(BY_LABEL),
    "a model's output": {"loss": 0.3, "logits": P},
    "a tuple with hidden states": (P, np.zeros((40, 5, 8))),
    "a tuple with a loss": (torch.tensor(0.3), torch.tensor(P), (torch.zeros(40, 8),)),
    "a Trainer's result": namedtuple("Result", "predictions label_ids")((P, np.zeros((40, 8))), Y),
    "equal batches": list(torch.tensor(P).split(10)),
    "unequal batches": torch.tensor(P).split(16),
    "batches of steps": [{"preds": batch} for batch in torch.tensor(P).split(16)],
    "rows": list(P),
    "a dict of columns": BY_NAME,
    "an Arrow table": pa.table(BY_NAME),
    "a structured array": pd.DataFrame(BY_NAME).to_records(index=False),
    "records": pd.DataFrame(BY_NAME).to_dict("records"),
    "numbered columns": pd.DataFrame({f"prob_{at}": P[:, at] for at in (2, 0, 1)}),
    "a pipeline's result": [[{"label": name, "score": BY_NAME[name][row]} for name in "bca"] for row in range(40)],
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_give_the_scores_of_the_plain_array(name):
    score = ct.InteractionScore(mu=np.zeros((3, 3)), inputs="probabilities", label_names=list("abc"))
    assert torch.equal(score.score(CONTAINERS[name], list(torch.tensor(Y).split(16))), score.score(P, Y))


@pytest.mark.parametrize(
    ("preds", "cause"),
    [
        ([[0.1, 0.2], [0.3]], "differ in length"),
        ([np.zeros((4, 2)), np.zeros((3, 5))], r"different shapes, such as \(4, 2\) and \(3, 5\)"),
        ([*BY_LABEL[:2], np.ones((40, 1))], "one column for label 2"),
        ({"scores": P}, "needs 'preds' or 'logits'"),
    ],
)
def test_a_container_that_cannot_be_read_is_explained(preds, cause):
    with pytest.raises(ValueError, match=cause):
        ct.InteractionScore(mu=np.zeros((3, 3)), inputs="probabilities").score(preds, Y)


def test_batches_of_two_classes_are_not_taken_for_labels():
    score, batches = ct.SingleLabelScore(inputs="probabilities"), np.split(BY_LABEL[0], 2)
    assert torch.equal(score.score(batches, Y[:, 0]), score.score(BY_LABEL[0], Y[:, 0]))


@pytest.mark.parametrize("make", [ct.EllipsoidScore, ct.CopulaScore])
def test_outputs_with_more_axes_keep_their_shape(make, tmp_path):
    target = torch.randn(3, 100, 4, 2, generator=torch.Generator().manual_seed(0))
    zeros = torch.zeros(100, 4, 2)

    def regions(preds, target):
        predictor = ct.ConformalPredictor(make().fit(preds=preds, target=target[0])).calibrate(preds, target[1])
        predictor.save(tmp_path / "c.safetensors")
        return ct.load(tmp_path / "c.safetensors").predict(preds)

    flat, shaped = regions(zeros.flatten(1), target.flatten(2)), regions(zeros, target)
    assert torch.equal(shaped.contains(target[2]), flat.contains(target[2].flatten(1)))
    assert torch.equal(shaped[:5].bounds()[0], flat.bounds()[0][:5].reshape(5, 4, 2))
    assert torch.equal(shaped.project(torch.ones(4, 2))[1], flat.project(torch.ones(8))[1])
    with pytest.raises(ValueError, match=r"has shape \(2, 4\), but those before had \(4, 2\)"):
        ct.load(tmp_path / "c.safetensors").predict(zeros.mT)
