"""Answers with parents, and children that need their parent, against trying each combination."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch

import conformal_torch as ct
from conformal_torch.labelsets.hierarchy.scores import HierarchyScore, ParentScore
from conformal_torch.labelsets.single_label import SingleLabelScore
from tests.labelsets.learned.synthetic import every_combination, every_score

NAMES = ["cat", "animal", "oak", "pet", "dog", "plant", "wolf", "rock"]
PARENTS = {"cat": "pet", "dog": "pet", "pet": "animal", "wolf": "animal", "oak": "plant", "rock": None}
LINKS = [(NAMES.index(child), NAMES.index(parent)) for child, parent in PARENTS.items() if parent]
FAMILIES = torch.tensor([[1, 1, 0, 1, 1, 0, 1, 0], [0, 0, 1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0, 0, 1]]).T.float()
ALL = every_combination(len(NAMES))
ALLOWED = torch.stack([ALL[:, child] <= ALL[:, parent] for child, parent in LINKS]).all(dim=0)
ROWS = 6
BASES = {
    "default": lambda: ct.InteractionScore(label_names=NAMES),
    "no_weight": lambda: ct.InteractionScore(2.0, 0.0, label_names=NAMES),
    "learned": lambda: ct.LearnedInteractionScore(label_names=NAMES),
    "adaptive": lambda: ct.LearnedInteractionScore(label_names=NAMES, adaptive=True),
}


def tree_rows(n, seed):
    """Every child has its parent, but the logits see each label alone."""
    random = np.random.default_rng(seed)
    labels = random.random((n, len(NAMES))) < 0.15
    for child, parent in LINKS:
        labels[:, parent] |= labels[:, child]
    return torch.tensor(np.round(4 * (2 * labels - 1.5 + random.normal(0, 1.4, labels.shape))) / 4), torch.tensor(
        labels
    )


def fitted(kind, base):
    logits, labels = tree_rows(60, 0)
    return kind(base, PARENTS).fit(preds=logits, target=labels, train_target=tree_rows(40, 1)[1].to_sparse())


@pytest.fixture(scope="module", params=BASES)
def case(request):
    score, logits = fitted(HierarchyScore, BASES[request.param]()), tree_rows(ROWS, 2)[0]
    logits[0], logits[1, 0], logits[1, 1] = math.inf, 9.0, -math.inf
    return score, logits, every_score(score, logits)


def test_exactly_the_combinations_with_an_orphan_are_ruled_out(case):
    assert case[2].isfinite().equal(ALLOWED.expand(ROWS, -1))


def test_every_search_agrees_with_trying_each_combination(case):
    score, logits, scores = case
    ranked = scores.sort(dim=1).values
    ties = [ranked[:, place] for place in (0, 3, 20)]
    for threshold in (*ties, ties[1].nextafter(ties[0] - 1), -1e9, 1e30, math.inf):
        sets = score.region(logits, threshold)
        inside, members, bounds = scores <= sets.threshold[:, None], sets.members(300), sets.label_bounds()
        assert sets.count().value.equal(inside.sum(dim=1))
        assert sets.log_size().exp().round().equal(inside.sum(dim=1).double())
        for row, explanation in enumerate(sets.explain()):
            expected = ALL[inside[row]]
            assert sorted(members[row].tolist()) == expected.tolist()
            assert members.scores(row).equal(ranked[row, : len(expected)])
            assert score.score(logits[row].expand(len(expected), -1), members[row]).equal(members.scores(row))
            assert bounds.possible[row].equal(expected.any(dim=0))
            assert bounds.certain[row].equal(expected.any(dim=0) & expected.all(dim=0))
            pairs = itertools.combinations(sorted(explanation.possible[:6]), 2)
            apart = {pair for pair in pairs if not expected[:, list(map(NAMES.index, pair))].all(dim=1).any()}
            assert {tuple(sorted(pair)) for pair in explanation.exclusions} == apart


def test_label_p_values_and_probabilities_follow_the_scores(case):
    score, logits, scores = case
    predictor = ct.ConformalPredictor(score).calibrate(*tree_rows(300, 3))
    found = predictor.predict(logits).label_p_values()
    for label, (state, p_values) in itertools.product(range(len(NAMES)), ((True, found.on), (False, found.off))):
        best = scores.masked_fill(ALL[:, label] != state, math.inf).argmin(dim=1)
        assert p_values[:, label].equal(predictor.p_value(logits, ALL[best]))
    probabilities = score.label_probabilities(logits).probabilities
    assert all((probabilities[:, child] <= probabilities[:, parent] + 1e-12).all() for child, parent in LINKS)
    if not getattr(score.base, "adaptive", False):
        torch.testing.assert_close(probabilities, (-scores).softmax(dim=1) @ ALL.double())


def test_ruling_out_keeps_the_coverage_with_smaller_sets():
    logits, labels = tree_rows(2000, 4)
    scores = fitted(HierarchyScore, BASES["default"]()), BASES["default"]().fit(target=tree_rows(60, 0)[1])
    strict, free = (ct.ConformalPredictor(each).calibrate(*tree_rows(2000, 3)).predict(logits) for each in scores)
    assert strict.contains(labels).double().mean() == pytest.approx(0.9, abs=0.025)
    assert strict.count().value.sum() < 0.6 * free.count().value.sum()


@pytest.mark.parametrize("name", ["default", "learned"])
def test_sets_of_parents_hold_the_true_parents_at_their_level(name):
    score, (logits, labels) = fitted(ParentScore, BASES[name]()), tree_rows(2000, 4)
    sets = ct.ConformalPredictor(score).calibrate(*tree_rows(2000, 3)).predict(logits)
    covered, true_parents, members = sets.contains(labels), labels.float() @ FAMILIES > 0, sets.members()
    assert sets.label_names == ["animal", "plant", "rock"]
    assert covered.double().mean() == pytest.approx(0.9, abs=0.025)
    assert [row in members[at].tolist() for at, row in enumerate(true_parents[:100].tolist())] == covered[:100].tolist()
    assert sets.contains(true_parents).equal(covered) and sets[5:9].contains(labels[5:9]).equal(covered[5:9])


def test_the_parents_of_single_labels_add_up_their_childrens_probabilities():
    logits, classes = tree_rows(20, 0)[0], torch.arange(20) % len(NAMES)
    shares = logits.softmax(dim=1) @ FAMILIES.double()
    expected = -shares[torch.arange(20), FAMILIES.argmax(dim=1)[classes]].log()
    for inputs, preds in (("logits", logits), ("probabilities", logits.softmax(dim=1))):
        score = ParentScore(SingleLabelScore(inputs, NAMES), PARENTS)
        torch.testing.assert_close(score.score(preds, classes), expected)
        assert score.region(preds, 1.0).contains(classes).equal(expected <= 1)
    for base in (SingleLabelScore(), ct.AutoScore("labels")):
        score = ParentScore(base, dict(LINKS)).fit(preds=logits, target=classes, train_target=classes.repeat(3))
        torch.testing.assert_close(score.score(logits, classes), expected)


@pytest.mark.parametrize("kind", [ParentScore, HierarchyScore])
def test_scores_survive_storage_and_depend_on_the_row_alone(kind, tmp_path):
    score, (logits, labels) = fitted(kind, BASES["learned"]()), tree_rows(40, 5)
    ct.ConformalPredictor(score).calibrate(logits, labels).save(tmp_path / "conformal.safetensors")
    expected, loaded = score.score(logits, labels), ct.load(tmp_path / "conformal.safetensors").score
    assert (repr(loaded), loaded.label_names, loaded.parents) == (repr(score), NAMES, score.parents)
    for twin in (loaded, copy.deepcopy(score), pickle.loads(pickle.dumps(score)), fitted(kind, loaded.base)):
        assert twin.score(logits, labels).equal(expected)
    assert torch.cat([score.score(logits[[row]], labels[[row]]) for row in range(40)]).equal(expected)


@pytest.mark.parametrize("kind", [ParentScore, HierarchyScore])
def test_probabilities_numbered_labels_and_unknown_labels(kind):
    logits, labels = tree_rows(60, 0)
    holed = torch.cat([torch.full((1, len(NAMES)), -100), labels])
    probabilities = torch.cat([logits[:1], logits]).sigmoid()
    score = kind(ct.InteractionScore(inputs="probabilities", drop_missing=True), dict(LINKS)).fit(target=holed)
    scores = score.score(probabilities, holed)
    assert scores[0].isnan() and score.region(probabilities, 1.0).known(holed).tolist() == [False] + [True] * 60
    torch.testing.assert_close(scores[1:], fitted(kind, BASES["default"]()).score(logits, labels))


@pytest.mark.parametrize("kind", [ParentScore, HierarchyScore])
@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ({"cat": "pet", "pet": "animal", "animal": "pet"}, "a cycle, 'pet' → 'animal' → 'pet'"),
        ({"cat": "cat"}, "a cycle, 'cat' → 'cat'"),
        ({"Cat": "pet"}, "parents names 'Cat', which the model's labels"),
        ({"pet": ["cat", "dog"]}, "map each label to its parent"),
        (["cat", "pet"], "must map each label to its parent"),
        ({}, "gives no label a parent"),
        ({number: number + 1 for number in range(40)}, "more than 32 ancestors"),
    ],
)
def test_bad_hierarchies_are_refused(kind, parents, message):
    with pytest.raises(ValueError, match=message):
        kind(BASES["default"](), parents)


def test_what_cannot_be_required_is_refused_and_the_old_fit_remains():
    with pytest.raises(ValueError, match=r"names 'mineral'.* use ParentScore"):
        HierarchyScore(BASES["default"](), {"rock": "mineral"})
    with pytest.raises(ValueError, match="must be an InteractionScore or a LearnedInteractionScore"):
        HierarchyScore(SingleLabelScore(), PARENTS)
    score, rows = fitted(HierarchyScore, BASES["default"]()), tree_rows(10, 5)
    before = score.score(*rows)
    with pytest.raises(ValueError, match="first 'cat' without 'pet'"):
        score.fit(target=[[1, 1, 0, 0, 0, 0, 0, 0]])
    assert score.score(*rows).equal(before)
