import pytest
import torch

import conformal_torch as ct

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ["common", "usual", "zinc", "lead"]
RARE = {"rare": ["zinc", "lead"]}


def rows(n, seed=0, rare=-4.0):
    generator = torch.Generator().manual_seed(seed)
    logits = 1.5 * torch.randn(n, 4, generator=generator) + torch.tensor([1, 0, rare, rare])
    return logits, torch.bernoulli(logits.sigmoid(), generator=generator)


def recall_of_rare(lists, target):
    true = target[:, 2:].bool()
    return ((true & lists.possible[:, 2:]).sum(dim=1).double() / true.sum(dim=1))[true.any(dim=1)]


@pytest.mark.parametrize("with_score", [False, True])
def test_a_group_gets_the_recall_that_one_cutoff_denies_it(with_score, tmp_path):
    given = {"score": ct.InteractionScore(mu=torch.zeros(4, 4), label_names=NAMES)} if with_score else {}
    calibration, (logits, target) = rows(5000), rows(10_000, 1)
    plain = ct.RecallPredictor(label_names=NAMES, **given).calibrate(*calibration).predict(logits)
    ct.RecallPredictor(label_names=NAMES, label_groups=RARE, **given).calibrate(*calibration).save(tmp_path / "file")
    predictor = ct.load(tmp_path / "file")
    lists = predictor.predict(logits)
    assert recall_of_rare(plain, target).mean() < 0.4 and 0.87 < recall_of_rare(lists, target).mean() < 0.94
    assert torch.equal(lists.possible[:, :2], plain.possible[:, :2])

    scores = predictor.join_scores([predictor.scores(logits[part], target[part]) for part in ([0], slice(1, None))])
    assert torch.equal(predictor.covered(scores), lists.recall(target))
    value, weight = predictor.side_shares(scores)["recall_of_rare"].outcomes
    torch.testing.assert_close(value[weight > 0], recall_of_rare(lists, target))


def test_each_row_left_out_in_turn_keeps_the_level_of_each_overlapping_group():
    predictor = ct.RecallPredictor(label_names=NAMES, label_groups=RARE | {"zinc": "zinc"}, label_alphas={"zinc": 0.05})
    scores, found = predictor.scores(*rows(120, rare=-1.5)), {"recall_of_rare": [], "recall_of_zinc": []}
    for row in range(120):
        predictor.calibrate_scores(scores[torch.arange(120) != row])
        for name, share in predictor.side_shares(scores[[row]], alpha=0.3).items():
            found[name] += share.outcomes.value[share.outcomes.weight > 0].tolist()
    assert (
        0.7 <= torch.tensor(found["recall_of_rare"]).mean() < 0.95 <= torch.tensor(found["recall_of_zinc"]).mean() < 1
    )


def test_a_group_with_too_few_examples_is_always_listed_and_says_how_many_it_lacks():
    logits, target = rows(200)
    target[:, 2] = torch.arange(200) < 3
    predictor = ct.RecallPredictor(label_names=NAMES, label_groups=["zinc", "usual"]).calibrate(logits, target)
    assert predictor.examples_missing() == {"zinc": 6, "usual": 0}
    with pytest.warns(ct.ConformalWarning, match="'zinc' needs 6 more"):
        assert predictor.predict(logits).possible[:, 2].all()
    target[:9, 2] = 1
    assert not predictor.calibrate(logits, target).predict(logits - 20).possible[:, 2].any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"label_groups": {"rare": []}}, "'rare' is empty"),
        ({"label_groups": {"rare": ["zink"]}}, r"unknown label 'zink' \(did you mean 'zinc'"),
        ({"label_groups": "zinc"}, "must be like"),
        ({"label_groups": RARE, "label_alphas": {"zinc": 0.1}}, "not one of label_groups"),
        ({"label_groups": RARE, "label_alphas": {"rare": 2}}, "between 0 and 1"),
        ({"label_groups": RARE, "label_names": None}, "needs the labels' names"),
        ({"score": ct.InteractionScore(mu=torch.zeros(4, 4))}, "to the score"),
    ],
)
def test_bad_groups_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ct.RecallPredictor(**{"label_names": NAMES} | arguments).calibrate(*rows(50))
