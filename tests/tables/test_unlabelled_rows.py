"""Rows that nobody has labelled yet are asked about, and rows that truly have no label are not."""

import json

import numpy as np
import pytest
from scipy import special, stats

from conformal_torch.core import unlabelled
from conformal_torch.core.unlabelled import FALSE_REFUSALS, LabelCounts
from conformal_torch.io.layout import Layout
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import open_rows
from tests.tables.saving import as_csv, save


def rows(count, mean=-2.0, spread=3.0, labels=8, seed=0):
    random = np.random.default_rng(seed)
    logits = random.normal(mean, spread, (count, labels))
    return logits, random.logistic(logits) > 0


@pytest.mark.parametrize(("count", "share"), [(100, 0.7), (1000, 0.3), (5000, 0.2), (50, 1.0)])
def test_unlabelled_rows_are_noticed_from_logits_and_from_probabilities(count, share):
    logits, target = rows(count)
    assert LabelCounts.of(logits, target, "logits").looks_unlabelled() is None
    target[: int(share * count)] = False
    halves = [LabelCounts.of(special.expit(logits[at::2]), target[at::2], "probabilities") for at in (0, 1)]
    reason = LabelCounts.of(logits, target, "logits").looks_unlabelled()
    assert "the model gives a label" in reason and (halves[0] + halves[1]).looks_unlabelled() == reason


@pytest.mark.parametrize("mean", [-7, -4, -1])
@pytest.mark.parametrize("labels", [3, 30])
def test_models_that_are_too_sure_or_useless_raise_no_doubt(mean, labels):
    logits, target = rows(20_000, mean, 2.0, labels)
    for outputs in 4 * logits, logits + 2, logits + 5, logits[::-1] + 3:
        assert LabelCounts.of(outputs, target, "logits").looks_unlabelled() is None


def test_the_training_labels_decide_where_there_are_any():
    logits, target = rows(1000)
    target[:400] = False
    assert LabelCounts.of(logits, target, "logits").looks_unlabelled(LabelCounts(5000, 2000)) is None
    assert "2% of the training rows" in LabelCounts(1000, 150).looks_unlabelled(LabelCounts(5000, 100))
    assert (
        LabelCounts.of(np.full((1, 3), 30.0), np.zeros((1, 3), bool), "logits").looks_unlabelled(LabelCounts(10**9))
        is None
    )


def test_the_bound_on_a_tail_holds():
    for trials in 1, 10, 300:
        for chance in 0.05, 0.3, 0.9:
            for hits in range(0, trials + 1, 1 + trials // 40):
                assert unlabelled._tail(hits, trials, chance) >= stats.binom.sf(hits - 1, trials, chance) * (1 - 1e-9)


def test_false_refusals_are_rarer_than_stated():
    """The worst model that the test allows, with training rows like the others."""
    random, refused = np.random.default_rng(0), 0
    for count in 15, 60, 400:
        for empty, trained in random.binomial(count, 0.25, (15_000, 2)).tolist():
            sure = [[count, empty, 0.1 * count, count - empty, 0]] * 3 + [[0] * 5]
            refused += bool(LabelCounts(count, empty, sure).looks_unlabelled())
            refused += bool(LabelCounts(count, empty, sure).looks_unlabelled(LabelCounts(count, trained, sure)))
    assert refused <= 45_000 * 3 * FALSE_REFUSALS < 2


def saved(folder, name, logits, target, cell=None):
    cells = [";".join(f"n{at}" for at in np.flatnonzero(row)) for row in target]
    cells[: len(cells) * 2 // 5] = cells[: len(cells) * 2 // 5] if cell is None else [cell] * (len(cells) * 2 // 5)
    header = [f"logit_n{at}" for at in range(logits.shape[1])]
    return str(save(folder, as_csv([["labels", *header], *zip(cells, *logits.T.tolist(), strict=True)]), name))


def kept(path, train=None, **flags):
    """The number of rows that a command would use. Each shard is counted apart and sent as JSON, as by a rank."""
    options, total, count = TableOptions(shard_rows=64, **flags), MissingTargets(), 0
    with open_rows(path, options, Layout(), None, with_truth=True) as reader:
        trained = sum(len(labels) for _, labels in reader.training_rows(train)) if train else None
        for shard in reader.shards():
            missing = MissingTargets()
            count += len(reader.read(shard, None, missing))
            total.add(**json.loads(json.dumps(vars(missing))))
        total.settle(options, reader.training_labels)
    return (count, trained) if train else count


def test_the_user_says_which_it_is(tmp_path):
    logits, target = rows(500)
    path, whole = saved(tmp_path, "part.csv", logits, target, ""), saved(tmp_path, "whole.csv", logits, target)
    with pytest.raises(ValueError, match=r"rows have no label, first at .*part.csv, line 2, .* --empty-labels unknown"):
        kept(path, drop_missing_targets=True)
    with pytest.raises(ValueError, match="of the training rows have none"):
        kept(path, whole)
    assert kept(path, empty_labels="none") == kept(whole) == 500
    assert kept(path, empty_labels="unknown") == target[200:].any(axis=1).sum()


def test_unknown_labels_are_counted_and_left_out_only_when_asked(tmp_path):
    path, whole = saved(tmp_path, "part.csv", *rows(500), "NA"), saved(tmp_path, "whole.csv", *rows(500))
    for paths in [path], [whole, path]:
        with pytest.raises(ValueError, match=r"200 rows lack a known label, first at .*part.csv, line 2\. .*--drop-"):
            kept(*paths)
    assert kept(path, path, drop_missing_targets=True) == (300, 300)
