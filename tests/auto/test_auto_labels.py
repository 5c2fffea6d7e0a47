import math

import pytest
import torch

import conformal_torch as ct

pytestmark = pytest.mark.filterwarnings("error")
NAMES = list("abcdefgh")


def bundled_rows(n, seed):
    """Labels come in four overlapping bundles, which a classifier of single labels does not know."""
    generator = torch.Generator().manual_seed(seed)
    bundles = torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0, 0], [0, 1] * 4])
    target = bundles[torch.randint(4, (n,), generator=generator)].float()
    return {"preds": 0.8 * target - 0.4 + torch.randn(n, 8, generator=generator), "target": target}


def class_rows(n, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(n, 8, generator=generator)
    return {"preds": logits, "target": torch.eye(8)[logits.softmax(dim=1).multinomial(1, generator=generator)[:, 0]]}


def test_it_takes_the_learned_score_where_that_wins(tmp_path):
    fit, train, test = bundled_rows(100, 0), bundled_rows(200, 1)["target"], bundled_rows(1000, 3)
    fit["target"][5, 2] = math.nan
    score = ct.AutoScore("labels", label_names=NAMES, drop_missing=True).fit(**fit, train_target=train.to_sparse())
    auto, plain = (
        ct.ConformalPredictor(each).calibrate(**bundled_rows(1000, 2))
        for each in (score, ct.InteractionScore().fit(target=train))
    )
    sets = auto.predict(test["preds"])
    assert score.choice in ("learned", "adaptive") and score.comparison[score.choice] < score.comparison["interaction"]
    assert sets.contains(test["target"]).double().mean() == pytest.approx(0.9, abs=0.035)
    assert sets.log_size().exp().mean() < 0.3 * plain.predict(test["preds"]).log_size().exp().mean()
    assert set(sets.members().names(0)[0]) < set(NAMES)
    assert score.label_probabilities(test["preds"][:3]).probabilities.shape == (3, 8)
    auto.save(tmp_path / "file")
    assert torch.equal(ct.load(tmp_path / "file").score.score(**test), score.score(**test))


@pytest.mark.parametrize("numbers", [False, True])
def test_one_label_a_row_gives_sets_of_classes(numbers):
    fit, calibration = class_rows(60, 0), class_rows(200, 1)
    if numbers:
        fit["target"], calibration["target"] = fit["target"].argmax(dim=1), calibration["target"].argmax(dim=1)
    else:
        calibration["target"][0] = 1  # One later row with several labels is a miss, and no error.
    score = ct.AutoScore("labels").fit(**fit)
    predictor = ct.ConformalPredictor(score).calibrate(**calibration)
    expected = -fit["preds"].double().log_softmax(dim=1) <= predictor.threshold()
    assert torch.equal(predictor.predict(fit["preds"]).bounds()[1], expected)
    assert "exactly one label" in score.fit_summary()


def test_too_few_rows_give_the_plain_default_and_say_so():
    fit, train = class_rows(59, 0), bundled_rows(100, 1)["target"]
    with pytest.warns(ct.ConformalWarning, match="needs 60 fitting rows.*plain interaction"):
        score = ct.AutoScore("labels").fit(**fit, train_target=train)
    assert torch.equal(score.score(**fit), ct.InteractionScore().fit(target=train).score(**fit))
    assert score.penalises_pairs and score.mu.shape == (8, 8)


def test_bad_rows_are_named():
    rows = bundled_rows(70, 0)
    with pytest.raises(ValueError, match="look like probabilities"):
        ct.AutoScore("labels").fit(preds=rows["preds"].sigmoid(), target=rows["target"])
    with pytest.raises(ValueError, match="train_target has 7 labels, but target has 8"):
        ct.AutoScore("labels").fit(**rows, train_target=rows["target"][:, :7])
    with pytest.raises(ValueError, match=r"target has shape \(70, 8\), but preds has shape \(69, 8\)"):
        ct.AutoScore("labels").fit(preds=rows["preds"][1:], target=rows["target"])
