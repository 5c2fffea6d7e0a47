import numpy as np
import pytest
import torch
from scipy.stats import kendalltau, rankdata

import conformal_torch as ct
from conformal_torch import UnguaranteedCopula
from tests.regression.noisy_rows import noisy_rows, predicted


def copula_of(name, rows, normalized=False):
    score = ct.CopulaScore(normalized).fit(**noisy_rows(30, m=rows["preds"].shape[1], seed=99))
    return UnguaranteedCopula(score, name).calibrate(**rows)


def test_empirical_copula_matches_a_search_over_all_ranks():
    rows = noisy_rows(200)
    sizes = (rows["target"] - rows["preds"]).abs().numpy()
    highest = rankdata(sizes, axis=0).max(axis=1)
    best = min(range(1, 201), key=lambda rank: abs((highest <= rank).mean() - 0.9))
    boxes = predicted(copula_of("empirical", rows), rows)
    np.testing.assert_allclose(boxes.half_widths[0], np.sort(sizes, axis=0)[best - 1])


def test_parametric_levels_follow_their_formulas():
    rows = noisy_rows(60, m=2)
    tau = kendalltau(*(rows["target"] - rows["preds"]).abs().T).statistic
    assert tau > 0.1
    assert copula_of("independent", rows).level(0.1) == pytest.approx(0.9**0.5)
    assert copula_of("gumbel", rows).level(0.1) == pytest.approx(0.9 ** (2 ** (tau - 1)))


@pytest.mark.parametrize("name", ["empirical", "independent", "gumbel"])
def test_thirty_rows_cover_only_59_percent_of_sixteen_targets(name):
    errors = torch.randn(40, 130, 16, generator=torch.Generator().manual_seed(0))
    preds, covered = torch.zeros(130, 16), []
    copula = UnguaranteedCopula(ct.CopulaScore().fit(preds=preds, target=errors[0]), name)
    for target in errors[1:]:
        covered.append(copula.calibrate(preds[:30], target[:30]).predict(preds[30:]).contains(target[30:]))
    assert torch.cat(covered).double().mean() == pytest.approx((30 / 31) ** 16, abs=0.05)


@pytest.mark.parametrize("normalized", [False, True])
def test_many_rows_come_close_and_leave_the_score_alone(normalized):
    copula, test = copula_of("empirical", noisy_rows(3000), normalized), noisy_rows(3000, seed=1)
    before = copula.score.score(**test)
    assert predicted(copula, test).contains(test["target"]).double().mean() == pytest.approx(0.9, abs=0.025)
    copula.calibrate(**test)
    assert torch.equal(copula.score.score(**test), before)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="empirical, independent, gumbel"):
        UnguaranteedCopula(ct.CopulaScore(), "clayton")
    with pytest.raises(ValueError, match="call fit"):
        UnguaranteedCopula(ct.CopulaScore()).calibrate([0.0, 0.0], [1.0, 2.0])
    with pytest.raises(ValueError, match="call calibrate"):
        UnguaranteedCopula(ct.CopulaScore()).predict([0.0])
