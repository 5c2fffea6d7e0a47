import io
import math
import re
from fractions import Fraction

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import conformal_torch as ct
from conformal_torch import plots
from conformal_torch.core.chance import range_of_chance

AWKWARD = ["$5 to $10", r"$\nonsense{$", "<b>&"]


@pytest.fixture
def ax():
    return Figure(figsize=(7, 5)).add_subplot()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(labels):
    return [label.get_text() for label in labels]


def label_sets(names=None):
    score = ct.InteractionScore(label_names=names).fit(target=[[1, 1, 0], [0, 0, 1]])
    return ct.ConformalPredictor(score).calibrate_scores(torch.linspace(0, 2.5, 19)).predict([[2, 0.5, -3], [0, 0, 0]])


def ellipsoids(threshold=2.0, targets=3):
    random = np.random.default_rng(0)
    residuals = random.normal(size=(50, targets)) @ random.normal(size=(targets, targets))
    score = ct.EllipsoidScore().fit(preds=0 * residuals, target=residuals)
    return score.region(random.normal(size=(3, targets)), threshold)


@pytest.mark.parametrize(("rows", "n"), [(1, 9), (40, 19), (500, 99), (3000, 3000), (10**6, 50), (200, None)])
def test_the_band_is_scipys(rows, n):
    rank = n and math.ceil(Fraction(9, 10) * (n + 1))
    law = stats.binom(rows, 0.9) if n is None else stats.betabinom(rows, rank, n + 1 - rank)
    expected = np.searchsorted(law.pmf(np.arange(rows + 1)).cumsum(), [0.025, 0.975]) / rows
    assert range_of_chance(rows, n, 0.1)[1:] == pytest.approx(expected, abs=3e-4 if rows > 4000 else 0)


def test_coverage_over_time_is_the_mean_of_each_window():
    covered = np.random.default_rng(0).random(200) < 0.8
    line = plots.coverage_over_time(covered, window=30, ax=Figure().add_subplot()).lines[-1]
    np.testing.assert_allclose(line.get_ydata(), np.convolve(covered, np.ones(30) / 30, "valid"))
    blocks = plots.coverage_over_time(covered.reshape(-1, 5).mean(axis=1), counts=[5] * 40, window=30, ax=line.axes)
    np.testing.assert_allclose(blocks.lines[-1].get_ydata(), line.get_ydata()[::5])


def test_limits_cut_an_ellipse_off_and_do_not_squeeze_it():
    score = ct.EllipsoidScore().fit(preds=np.zeros((3, 2)), target=[[1, 1], [-1, 0], [0, -1]])
    region = score.region(np.zeros((1, 2)), 2.0)
    whole, cut = (plots.regions(each, ax=Figure().add_subplot()).patches[0] for each in (region, region.clip(-0.5)))
    np.testing.assert_allclose(cut.get_xy(), whole.get_xy().clip(min=-0.5))


def test_coverage_by_level_counts_p_values_above_alpha(ax):
    plots.coverage_by_level([0.1, 0.3, 1.0], counts=[1, 2, 1], n_calibration=9, alpha=0.1, ax=ax)
    measured = dict(ax.lines[1].get_xydata())
    assert (measured[0.905], measured[0.9], measured[0.705], measured[0.7]) == (1, 0.75, 0.75, 0.25)
    assert legend(ax)[-1] == "75.0% at α = 0.1"


def test_groups_below_their_band_come_first_and_only_they_are_marked(ax):
    groups, coverage, counts = ["fine", "low", 3, "best"], [0.9, 0.7, 0.5, 1], [500, 500, 2, 9]
    plots.coverage_by_group(coverage, groups, counts=counts, limit=3, ax=ax)
    assert ticks(ax.get_yticklabels()) == ["low (500)", "3 (2)", "fine (500)"]
    assert ax.lines[-1].get_xydata().tolist() == [[0.7, 0]] and "3 of 4" in ax.get_xlabel()


def test_sizes_account_for_every_row_even_beyond_the_range_of_floats(ax):
    log_sizes = [-math.inf, 0, math.log(10), 1000 * math.log(10), math.inf]
    plots.size_distribution(log_sizes, exact=[1, 1, 1, 0, 1], counts=[2, 1, 2, 1, 1], ax=ax)
    assert legend(ax) == ["Estimated", "Median 10", "Mean 2.5 × 10⁹⁹⁹", "Empty: 2 of 7 rows", "Unbounded: 1 of 7 rows"]
    assert [patch.get_data().values.sum() for patch in ax.patches] == [3, 4]


def test_small_counts_get_a_bar_each(ax):
    plots.size_distribution(np.log([1, 1, 2, 4]), ax=ax)
    ax.figure.draw_without_rendering()
    assert ax.patches[0].get_data().values.tolist() == [2, 1, 0, 1] and ticks(ax.get_xticklabels()) == list("1234")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log_sizes", [[0.0], [-math.inf], [math.inf] * 2, [-40.0, -39.0], [5000.0] * 2])
def test_degenerate_sizes_still_draw(ax, log_sizes):
    assert legend(plots.size_distribution(log_sizes, ax=ax))
    ax.figure.draw_without_rendering()


def test_a_truth_that_is_no_member_gets_its_own_column(ax):
    plots.label_sets(label_sets(["cat", "dog", "fish"]), target=[[0, 0, 1], [0, 0, 0]], ax=ax)
    assert ticks(ax.get_yticklabels()) == ["cat", "dog", "fish"]
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0, 1], [0], [2]]
    assert ticks(ax.get_xticklabels())[-1] == "\ntruth" and ax.get_title() == "All 2 label sets; the truth is missed"


def test_the_title_says_when_a_set_is_cut_or_empty(ax):
    assert plots.label_sets(label_sets(), limit=1, ax=ax).get_title() == "1 best of 2 label sets"
    title = plots.label_sets(label_sets(), target=[1, 0, 0], limit=1, ax=ax).get_title()
    assert title == "1 best of 2 label sets; the truth is among the rest"
    empty = ct.InteractionScore(mu=np.zeros((2, 2))).region([[0, 0]], 0.1)
    assert plots.label_sets(empty, ax=ax).get_title() == "No label set is plausible"


def test_the_heat_map_of_many_labels_keeps_those_that_differ(ax):
    train = torch.sparse_coo_tensor([[0, 0, 1, 1], [7, 500, 7, 29_999]], [1] * 4, (2, 30_000), check_invariants=True)
    plots.penalty_matrix(ct.InteractionScore().fit(target=train), limit=3, ax=ax)
    assert ticks(ax.get_yticklabels()) == ["label 7", "label 500", "label 29999"]
    assert ax.images[0].get_array().tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0]]


def test_an_ellipse_is_the_shadow_of_its_ellipsoid(ax):
    region = ellipsoids()
    plots.regions(region, dims=(2, 0), ax=ax)
    offsets = ax.patches[1].get_xy() - region.center[1, [2, 0]].numpy()
    shadow = region.covariance[1][[2, 0]][:, [2, 0]].numpy()
    np.testing.assert_allclose((offsets * np.linalg.solve(shadow, offsets.T).T).sum(axis=1), region.radius[1] ** 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("targets", [1, 2])
def test_empty_and_unbounded_regions_are_counted_and_misses_marked(ax, targets):
    region = ellipsoids(torch.tensor([1, math.inf, -math.inf]), targets)
    plots.regions(region, region.center, ax=ax)
    assert len(ax.patches) == 1 and legend(ax) == ["2 empty or unbounded, not drawn", "True value", "Missed"]
    assert len(ax.lines[-1].get_xydata()) == 1


def test_a_missing_target_is_neither_a_hit_nor_a_miss(ax):
    score = ct.CopulaScore(drop_missing=True).fit(preds=np.zeros((2, 2)), target=[[1, 2], [2, 1]])
    plots.regions(score.region(np.zeros((2, 2)), 0.5), [[0, 1], [0, math.nan]], color=np.ones(3) / 2, ax=ax)
    assert len(ax.patches) == 2 and legend(ax) == ["True value"] and ax.lines[-1].get_xydata().tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "draw",
    [
        lambda ax: plots.coverage_by_group([1, 0, 1], AWKWARD, ax=ax),
        lambda ax: plots.label_sets(label_sets(AWKWARD), target=[1, 1, 1], ax=ax),
        lambda ax: plots.penalty_matrix(np.eye(3), label_names=AWKWARD, ax=ax),
        lambda ax: plots.regions(ellipsoids(), target_names=AWKWARD, label=AWKWARD[1], ax=ax),
    ],
)
def test_names_are_drawn_as_written_and_no_setting_changes(ax, draw):
    settings = dict(dict.items(matplotlib.rcParams))
    assert draw(ax) is ax and dict(dict.items(matplotlib.rcParams)) == settings
    with matplotlib.rc_context({"svg.fonttype": "none"}), io.StringIO() as svg:
        ax.figure.savefig(svg, format="svg")
        assert re.search(r">\$5 to \$10[^<]*</text>", svg.getvalue())


def test_bad_input_names_its_cause(ax):
    cases = {
        "no rows": lambda: plots.coverage_by_level([], ax=ax),
        "between 0 and 1": lambda: plots.coverage_by_level([2.0], ax=ax),
        "groups has 1": lambda: plots.coverage_by_group([1, 0], ["a"], ax=ax),
        "NaN": lambda: plots.size_distribution([math.nan], ax=ax),
        "counts must be": lambda: plots.size_distribution([1.0], counts=[1, 2], ax=ax),
        "there are 2 rows": lambda: plots.label_sets(label_sets(), 2, ax=ax),
        "label_names has 1": lambda: plots.penalty_matrix([[0, 1], [1, 0]], label_names=["a"], ax=ax),
        "has no mu": lambda: plots.penalty_matrix(ct.InteractionScore(), ax=ax),
        "got Ellipsoids": lambda: plots.label_sets(ellipsoids(), ax=ax),
        "predict returns": lambda: plots.regions(np.ones((3, 2)), ax=ax),
        "n_calibration must be": lambda: plots.coverage_by_level([0.5], n_calibration={"a": 9}, ax=ax),
        "dims must be": lambda: plots.regions(ellipsoids(), dims=(0, 3), ax=ax),
        "use plots.label_sets": lambda: plots.regions(label_sets(), ax=ax),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
