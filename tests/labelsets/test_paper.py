import numpy as np
import pytest
from hypothesis import assume, given, settings

import conformal_torch as ct
from benchmarks.baseline_pbecp import pbecp
from tests.labelsets.brute_force import ALGORITHMS, as_sets, cases, random_mu
from tests.labelsets.pseudocode import Pseudocode


def generated(case, algorithm):
    return case.sets.members(1024, algorithm).generated.item()


@settings(max_examples=300)
@given(cases(extreme=False))
def test_caecp_never_generates_more_than_ecp(case):
    assume(case.threshold < np.inf)
    assert len(case.members) <= generated(case, "caecp") <= generated(case, "ecp") <= len(case.combinations)


@settings(max_examples=300)
@given(cases(extreme=False))
def test_proposition_16_bounds_what_pbecp_generates(case):
    likely = case.logits > 0
    # The proposition assumes l1 = l0: the likely labels carry no penalty together.
    assume(case.threshold < np.inf and case.score.weight * case.mu[np.ix_(likely, likely)].sum() == 0)
    assert generated(case, "pbecp") <= (len(likely) - likely.sum() + 3) * len(case.members) + 1


@pytest.mark.parametrize("algorithm", ["ecp", "caecp", "pbecp"])
def test_each_algorithm_generates_as_many_vectors_as_its_pseudocode(algorithm):
    rng = np.random.default_rng(0)
    for labels in rng.integers(1, 8, 200):
        probabilities, mu = rng.integers(17, size=labels) / 16, random_mu(rng, labels, "binary") / 4
        score = ct.InteractionScore(2.0, 1.0, mu, "probabilities")
        threshold = score.score([probabilities], [rng.random(labels) < 0.1 + 0.8 * probabilities]).item()
        expected = Pseudocode(probabilities, mu, threshold)
        getattr(expected, algorithm)()
        assert score.region([probabilities], threshold).members(algorithm=algorithm).generated == len(
            expected.generated
        )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [([0.1, 0.2, 0.4], [[], ["2"]]), ([0.9, 0.2, 0.4], [["0"], ["0", "2"]]), ([0.9, 0.8, 0.1], [["0"], ["1"]])],
    ids=["no likely label", "one", "two that conflict"],
)
def test_prefixes_shorter_than_the_paper_assumes(algorithm, probabilities, expected):
    score = ct.InteractionScore(2.0, 1.0, mu=[[0, 1, 0], [1, 0, 0], [0, 0, 0]], inputs="probabilities")
    threshold = score.score([probabilities], [[str(label) in expected[1] for label in range(3)]])
    assert score.region([probabilities], threshold).members(algorithm=algorithm).names(0) == expected


@pytest.mark.parametrize(("name", "threshold", "rows"), [("arxiv", 1.98, 40), ("asrs", 3.06, 4)])
def test_members_equal_the_numpy_baseline_on_real_rows(real_data, name, threshold, rows):
    data = np.load(real_data / "logits" / f"{name}.npz")
    train, logits = data["train_labels"].astype(np.float32), data["test_logits"][:rows].astype(float)
    expected = [pbecp(row, (train.T @ train == 0) * 1.0, threshold)[0] for row in 1 / (1 + np.exp(-logits))]
    sets = ct.InteractionScore(2.0, 1.0).fit(target=train).region(logits, threshold)
    for algorithm in ALGORITHMS:
        assert [set(as_sets(row)) for row in sets.members(100_000, algorithm)] == expected
