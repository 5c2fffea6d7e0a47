"""The invariants that every score and every rule keeps."""

import copy
import inspect
import io
import itertools
import math
import pickle
from dataclasses import replace

import pytest
import torch

import conformal_torch as ct
from conformal_torch.core.state import Encoded, Storable, decode, encode
from tests.methods import FOLDS, METHODS
from tests.stored.others import OTHERS

# With so few rows a rule may decide nothing, which it says. Torch 2.11 warns of checks that were asked for.
pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:.* within reach$", "ignore:AutoScore needs", "ignore:Sparse invariant"
)


def over(wanted=lambda method: True):
    return pytest.mark.parametrize("method", [pytest.param(m, id=name) for name, m in METHODS.items() if wanted(m)])


every_method = over()
every_score = over(lambda method: method.rule == "ConformalPredictor")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def part(results, rows):
    return {name: values[rows] for name, values in results.items()}


def example(method):
    return method.calibrated(method.rows(59, 2)), method.rows(24, 3)


def test_every_public_score_rule_and_covariance_is_under_contract():
    public = {getattr(ct, name) for name in ct.__all__}
    kinds = {each._kind for each in public if inspect.isclass(each) and issubclass(each, Storable)} - {None}
    trees = "".join(repr(encode(example(method)[0]).tree) for method in METHODS.values())
    # These take other inputs or answer at one level, so they have tests of their own and files in tests/stored/.
    assert {kind for kind in kinds if f"'kind': '{kind}'" not in trees} == set(OTHERS)


@every_score
def test_the_threshold_is_the_exact_rank_and_p_values_agree(method):
    rows = method.rows(149, 2)
    predictor = method.calibrated(rows)
    scores = method.score.score(rows.preds, rows.target, features=rows.features)
    assert scores.dtype == torch.float64 and scores.isfinite().all() and predictor.n_calibration == 149
    for alpha, rank in ((0.1, 135), (0.18, 123), (0.007, 149)):  # In floats, 150 × (1 − 0.18) exceeds 123.
        assert predictor.threshold(alpha) == scores.sort().values[rank - 1]
        results = method.results(predictor, rows, alpha)
        assert_identical(results["p_value"], (1 + (scores >= scores[:, None]).sum(dim=1)).double() / 150)
        assert_identical(results["contains"], results["p_value"] > alpha)
        assert_identical(results["covered"], results["contains"].double())


@over(lambda method: not method.is_cross)
def test_each_row_left_out_in_turn_is_covered_at_the_level(method):
    # Exchangeability makes this mean the coverage itself, so the guarantee is checked with no sampling error.
    rows = method.rows(51, 2)
    predictor = method.calibrated(rows)
    scores = predictor.scores(rows.preds, rows.target, features=rows.features)
    covered = [
        predictor.calibrate_scores(scores[torch.arange(51) != row]).covered(scores[[row]], alpha=0.2)
        for row in range(51)
    ]
    assert 0.8 <= torch.cat(covered).mean() < 0.95


@every_method
def test_too_few_rows_give_the_whole_space(method):
    predictor, rows = method.calibrated(method.rows(FOLDS, 2)), method.rows(4, 3)
    with pytest.warns(ct.ConformalWarning, match=r"needs at least \d+ calibration rows"):
        results = method.results(predictor, replace(rows, preds=1e4 * rows.preds))
    assert results["contains"].all() and results["threshold"].isposinf().all()
    if method.of_labels:
        assert not results["lower"].any() and results["upper"].all()
        width = results["upper"].shape[1]
        everything = width if isinstance(predictor.score, ct.SingleLabelScore) else 2**width
        assert results["log_size"].tolist() == pytest.approx([math.log(everything)] * 4)
    else:
        assert (
            torch.cat([-results["lower"], results["upper"]]).isposinf().all() and results["log_size"].isposinf().all()
        )


@every_method
def test_a_group_is_calibrated_as_if_alone_and_a_small_or_unseen_one_gets_everything(method):
    calibration, rows = method.rows(62, 2), method.rows(8, 3)
    predictor = method.calibrated(calibration, groups=["a"] * 30 + [7] * 30 + ["small"] * 2)
    with pytest.warns(ct.ConformalWarning, match="'small' has 2, 'unseen' has 0"):
        results = method.results(predictor, rows, groups=["a", "7", "small", "unseen"] * 2)
    for first, alone in enumerate((calibration[:30], calibration[30:60])):
        assert_identical(part(results, slice(first, None, 4)), method.results(method.calibrated(alone), rows[first::4]))
    assert results["threshold"][[2, 3, 6, 7]].isposinf().all() and results["contains"][[2, 3, 6, 7]].all()


@over(lambda method: method.make_score is not None)
def test_calibration_rows_never_shape_the_score(method):
    before = encode(method.score)
    method.results(*example(method))
    after = encode(method.score)
    assert after.tree == before.tree
    assert_identical(after.tensors, before.tensors)
    with pytest.raises(ValueError, match="include copies"):
        method.calibrated(method.fitting_rows.map(torch.clone))


@over(lambda method: method.make_score is not None)
def test_fitting_again_outdates_the_calibration_but_not_earlier_regions_or_the_random_state(method):
    score, rows = copy.deepcopy(method.score), method.rows(24, 3)
    predictor = method.calibrated(method.rows(59, 2), score)
    expected, region = method.results(predictor, rows), method.predict(predictor, rows, alpha=0.2)
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        method.fit(score, method.rows(12, 4))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_identical((region.contains(rows.target), region.log_size()), (expected["contains"], expected["log_size"]))
    with pytest.raises(ct.StaleCalibrationError):
        method.predict(predictor, rows)


@every_score
def test_a_target_that_scores_exactly_the_threshold_is_inside(method):
    rows = method.rows(200, 3)
    scores = method.score.score(rows.preds, rows.target, features=rows.features)
    region = method.score.region(rows.preds, scores, features=rows.features)
    (lower, upper), target = region.bounds(), method.score.answer_target(rows.target, rows.preds.shape[1])
    assert region.contains(rows.target).all() and ((lower <= target) & (target <= upper)).all()
    just_below = scores.nextafter(torch.tensor(-math.inf).double())
    assert not method.score.region(rows.preds, just_below, features=rows.features).contains(rows.target).any()


@over(lambda method: method.of_labels)
def test_label_regions_agree_with_trying_every_label_set(method):
    rows = method.rows(59, 2)  # The calibration rows, so that some score equals the threshold.
    region = method.predict(method.calibrated(rows), rows, alpha=0.3)
    label_sets = torch.tensor(list(itertools.product([False, True], repeat=region.bounds()[0].shape[1])))
    inside = torch.stack([region.contains(labels.expand(len(rows), -1)) for labels in label_sets], dim=1)
    (lower, upper), size, log_counts = region.bounds(), region.size(), inside.sum(dim=1).double().log()
    assert (((lower[:, None] <= label_sets) & (upper[:, None] >= label_sets)).all(dim=2) >= inside).all()
    torch.testing.assert_close(size.log_size[size.exact], log_counts[size.exact])
    assert (size.log_size >= log_counts - 1e-9).all() and (method.is_cross or size.exact.all())
    if isinstance(region, ct.LabelSets):
        members = region.members()
        assert [sorted(members[row].tolist()) for row in range(len(rows))] == [
            label_sets[row].tolist() for row in inside
        ]


@over(lambda method: not method.of_labels)
def test_regression_regions_agree_with_throwing_darts(method):
    predictor, rows = example(method)
    darts = torch.rand(3000, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    one = method.predict(predictor, rows[:1], alpha=0.2)
    (lower, upper), size = one.bounds(), one.size()
    darts = lower + (1.2 * darts - 0.1) * (upper - lower)
    inside = method.predict(predictor, rows[[0] * len(darts)], alpha=0.2).contains(darts)
    assert ((lower <= darts) & (darts <= upper))[inside].all()
    volume = float(inside.double().mean() * (1.2 * (upper - lower)).prod())
    if size.exact:
        assert float(size.log_size.exp()) == pytest.approx(volume, rel=0.2) and size.standard_error == 0
    else:
        assert size.log_size.exp() >= volume and size.standard_error > 0


@over(lambda method: not method.is_cross)
def test_non_empty_regions_hold_something_and_lose_nothing(method):
    predictor, rows = example(method)
    plain, filled = (method.predict(predictor, rows, alpha=0.95, non_empty=option) for option in (False, True))
    assert (filled.threshold >= plain.threshold).all()
    scores = predictor.scores(rows.preds, rows.target, features=rows.features)
    lists = method.rule in ("RecallPredictor", "PrecisionPredictor")
    held = filled.recall(rows.target) if lists else filled.contains(rows.target).double()
    assert_identical(
        predictor.covered(scores, alpha=0.95, lowest=predictor.lowest_thresholds(rows.preds, rows.features)), held
    )
    if method.of_labels:
        assert filled.log_size().min() >= 0
    else:
        assert filled.contains(filled.center).all()


@every_method
def test_a_row_does_not_depend_on_its_batch_the_threads_or_autocast(method):
    predictor, rows = example(method)
    whole, threads = method.results(predictor, rows), torch.get_num_threads()
    for index in ([5], [23, 0, 0, 7], slice(3, 20)):
        assert_identical(method.results(predictor, rows[index]), part(whole, index))
    try:
        torch.set_num_threads(1 if threads > 1 else 2)
        with torch.autocast("cpu", dtype=torch.bfloat16), torch.inference_mode():
            assert_identical(method.results(predictor, rows), whole)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
@every_method
def test_results_are_on_the_device_of_the_inputs(method, tmp_path):
    predictor, rows = method.calibrated(method.rows(60, 2), groups=["a", 7] * 30), method.rows(8, 3)
    on_gpu = method.calibrated(method.rows(60, 2).map(torch.Tensor.cuda), groups=["a", 7] * 30)
    on_gpu.save(tmp_path / "file")
    expected = {name: each.cuda() for name, each in method.results(predictor, rows, groups=[7, "a"] * 4).items()}
    for each in (on_gpu, ct.load(tmp_path / "file").to("cuda")):
        torch.testing.assert_close(method.results(each, rows.map(torch.Tensor.cuda), groups=[7, "a"] * 4), expected)
    if not method.is_cross:
        assert method.predict(
            on_gpu, rows.map(torch.Tensor.cuda), alpha=0.9, groups=[7] * 8, non_empty=True
        ).threshold.is_cuda


@every_method
def test_to_takes_a_device_and_never_a_dtype(method):
    predictor, rows = example(method)
    expected = method.results(predictor, rows)
    for bad in (torch.float16, "gpu"):
        with pytest.raises(ValueError, match="must be a device"):
            predictor.to(bad)
    assert_identical(method.results(predictor.to("mps"), rows), expected)


@every_method
def test_files_and_checkpoints_give_identical_results(method, tmp_path):
    predictor, rows = method.calibrated(method.rows(60, 2), groups=["a", 7] * 30), method.rows(8, 3)
    predictor.save(tmp_path / "file", store_rows=True)
    encoded, checkpoint = encode(predictor), io.BytesIO()
    torch.save([encoded.tree, encoded.tensors], checkpoint)
    checkpoint.seek(0)
    expected = method.results(predictor, rows, groups=[7, "a"] * 4)
    restored = decode(Encoded(*torch.load(checkpoint, weights_only=True)))
    sent_to_a_worker = pickle.loads(pickle.dumps(predictor))
    for loaded in (ct.load(tmp_path / "file").to("cpu"), restored, sent_to_a_worker):
        assert type(loaded) is type(predictor) and encode(loaded).tree == encoded.tree
        assert_identical(method.results(loaded, rows, groups=[7, "a"] * 4), expected)


@every_method
def test_results_depend_on_the_values_not_on_their_type(method):
    predictor, rows = example(method)
    rows = rows.map(lambda values: (16 * values.float()).round() / 16)  # Exact in every float type.
    expected = method.results(predictor, rows)
    for change in (torch.Tensor.bfloat16, lambda x: x.half().numpy(), lambda x: x.double().requires_grad_()):
        results = method.results(predictor, rows.map(change))
        assert_identical(results, expected)
        assert not any(values.requires_grad for values in results.values())


@every_method
def test_inputs_are_neither_changed_nor_kept(method):
    predictor, rows = example(method)
    rows = rows.map(torch.Tensor.double)
    buffers = rows.map(torch.clone)
    expected = method.results(predictor, buffers)
    assert_identical(vars(buffers), vars(rows))
    region = method.predict(predictor, buffers, alpha=0.2)
    buffers.map(lambda values: values.fill_(9))
    assert_identical((region.contains(rows.target), region.log_size()), (expected["contains"], expected["log_size"]))


@every_method
def test_an_empty_batch_gives_empty_results(method):
    predictor, rows = example(method)
    assert_identical(method.results(predictor, rows[:0]), part(method.results(predictor, rows), slice(0)))


@every_method
def test_bad_input_is_refused_with_its_cause(method):
    predictor, rows = example(method)
    cases = [
        ("NaN.* row 3", replace(rows, preds=rows.preds.index_fill(0, torch.tensor(3), math.nan))),
        (r"shape \(24, 2\)", replace(rows, preds=rows.preds[:, :2])),
        (r"target has shape \(23, ", replace(rows, target=rows.target[1:])),
    ]
    for message, bad in cases:
        with pytest.raises(ValueError, match=message):
            method.predict(predictor, bad).contains(bad.target)
        with pytest.raises(ValueError, match=message):
            method.calibrated(bad, predictor.score)
