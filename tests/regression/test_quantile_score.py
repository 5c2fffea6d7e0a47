import pytest
import torch

import conformal_torch as ct


def skewed_rows(n, seed=0, too_sure=1.0):
    """Exponential errors on three scales, with their true 5% and 95% quantiles. `too_sure` narrows the last."""
    generator = torch.Generator().manual_seed(seed)
    scale = (0.1 + torch.rand(n, 3, generator=generator, dtype=torch.float64)) * torch.tensor([1e-6, 1.0, 1e6])
    target = scale * torch.empty(n, 3, dtype=torch.float64).exponential_(generator=generator)
    ends = -torch.tensor([0.95, 0.05], dtype=torch.float64).log().repeat(3, 1)
    ends[2] = ends[2].mean() + (ends[2] - ends[2].mean()) / too_sure
    return {"preds": scale[:, :, None] * ends, "target": target}


def calibrated_boxes(score, **kind):
    test = skewed_rows(4000, 2, **kind)
    predictor = ct.ConformalPredictor(score).calibrate(**skewed_rows(4000, 1, **kind))
    return predictor, predictor.predict(test["preds"]), test


def test_a_threshold_of_one_gives_the_models_own_box_also_where_it_is_crossed():
    preds = skewed_rows(20)["preds"]
    for given in (preds, preds.flip(2)):
        torch.testing.assert_close(torch.stack(ct.QuantileScore().region(given, 1.0).bounds(), dim=2), preds)


@pytest.mark.parametrize("fitted", [False, True])
def test_all_targets_are_covered_at_once_and_the_file_gives_the_same(fitted, tmp_path):
    score = ct.QuantileScore().fit(**skewed_rows(500)) if fitted else ct.QuantileScore()
    predictor, boxes, test = calibrated_boxes(score)
    lower, upper = boxes.bounds()
    inside = ((lower <= test["target"]) & (test["target"] <= upper)).all(dim=1)
    assert inside.double().mean() == pytest.approx(0.9, abs=0.02)
    assert torch.equal(boxes.contains(test["target"]), inside)
    assert torch.equal(score.score(**test) <= boxes.threshold, inside)
    predictor.save(tmp_path / "file")
    assert torch.equal(ct.load(tmp_path / "file").predict(test["preds"]).bounds()[1], upper)


def test_a_fit_keeps_one_overconfident_target_from_widening_the_others():
    plain = calibrated_boxes(ct.QuantileScore(), too_sure=10)[1]
    fitted = calibrated_boxes(ct.QuantileScore().fit(**skewed_rows(500, too_sure=10)), too_sure=10)[1]
    assert (fitted.half_widths / plain.half_widths)[:, :2].mean() < 0.3


def test_one_target_and_intervals_of_no_width():
    score, preds = ct.QuantileScore(), [[0.0, 0.0], [2.0, 2.0], [1.0, 3.0]]
    assert score.score(preds, [0.0, 2.0, 2.0]).tolist() == score.lowest(preds).tolist() == [0, 0, 0]
    assert score.score(preds, [1e150, 3.0, 2.0]).isfinite().all()
    assert score.region(preds, 1.0).bounds()[1].tolist() == pytest.approx([0, 2, 3])


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"\(5, 3\), but must be \[rows, targets, 2\]"):
        ct.QuantileScore().score(torch.zeros(5, 3), torch.zeros(5, 3))
    with pytest.raises(ValueError, match="preds is NaN in 1 of 1"):
        ct.QuantileScore().score([[0.0, torch.nan]], [0.0])
    with pytest.raises(ValueError, match="2 targets, but the score was fitted on 3"):
        ct.QuantileScore().fit(**skewed_rows(20)).region(torch.zeros(5, 2, 2), 1.0)
