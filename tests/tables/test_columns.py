"""Which columns are taken for the outputs, the truth, the features and the groups."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import conformal_torch as ct
from conformal_torch.io.layout import Layout
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import open_rows
from tests.tables.saving import as_csv, as_jsonl, save

NO_NAMES = Layout(kind="predictions")


def read(path, known=None, with_truth=True, **options):
    """The layout and the rows of a table of one shard."""
    with open_rows(str(path), TableOptions(**options), known or Layout(), None, with_truth=with_truth) as reader:
        return reader.layout, reader.read(next(reader.shards()))


def numbered(folder, header):
    """A table of one row, in which each column holds its position, or a word if its name ends with `!`."""
    names = header.split(",")
    row = ["word" if name.endswith("!") else place for place, name in enumerate(names)]
    return save(folder, as_csv([[name.rstrip("!") for name in names], row]))


@pytest.mark.parametrize(
    ("header", "preds", "target"),
    [
        ("pred_std,pred,actual", [1], [2]),
        ("pred_baseline,prediction,target,target_std", [1], [2]),
        ("pred_price_std,pred_price,pred_lower_95,target_price", [1], [3]),
        ("pred_a_v2,pred_model!,pred_a,pred_b,b,a", [2, 3], [5, 4]),
        ("pred_min,pred_max,true_max,true_min", [0, 1], [3, 2]),
        ("pred_std,pred_mean,actual", [1], [2]),
        ("pred_time,actual", [0], [1]),
        ("prediction!,pred_price,actual", [1], [2]),
        ("pred,pred_a,target_a", [1], [2]),
        ("pred_a,baseline_pred,target_a", [0], [2]),
        ("y_pred_forest,baseline_pred,y_pred,y_test", [2], [3]),
        ("x_pred,y_pred,y_true,x_true", [0, 1], [3, 2]),
        ("pred,x,y,actual", [0], [3]),
        ("yhat,yhat_lower,yhat_upper,y", [0], [3]),
        ("pred_a,target_a,target!", [0], [1]),
    ],
)
def test_predictions_and_their_truth(tmp_path, header, preds, target):
    path = numbered(tmp_path, header)
    layout, rows = read(path)
    assert (rows.preds.tolist(), rows.target.tolist()) == ([preds], [target])
    for stored in vars(layout.usage()), {}:
        known = Layout(**stored, kind=layout.kind, names=layout.names)
        assert read(path, known, with_truth=False)[1].preds.tolist() == [preds]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("pred_price,target_price,actual_price", "'target_price', 'actual_price' could be the true values"),
        ("pred_price,price,actual_price", "'actual_price', 'price' could be the true values"),
        ("pred,target,actual", "'target', 'actual' could be the true values: say which with --targets"),
        ("y_pred,y_test,y_true", "could be the true values"),
        ("pred,prediction,actual", "'pred', 'prediction' could be the outputs: say which with --predictions"),
        ("pred_a,a_pred,target_a", "'pred_a', 'a_pred' could be the outputs"),
        ("pred_forest,pred_ridge,actual", "could be the prediction of 'actual'"),
        ("pred_forest,ridge_pred,actual", "could be the outputs"),
        ("pred_std,actual", "'pred_std', but not the outputs that this describes"),
        ("pred_a,pred_b,target_a", "has no column 'target_b'"),
        ("lower,upper,actual", "For quantiles, give --score quantile"),
    ],
)
def test_columns_that_leave_a_doubt(tmp_path, header, message):
    with pytest.raises(ValueError, match=message):
        read(numbered(tmp_path, header))


def test_two_truths_that_agree_leave_no_doubt(tmp_path):
    assert read(save(tmp_path, "pred,target,actual\n1,2,2\n"))[1].target.tolist() == [[2]]
    path = save(tmp_path, "logit_a,logit_b,labels,target,a,b\n1,2,a,somebody,1,0\n1,2,b,nobody,0,1\n")
    assert read(path)[1].target.tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("columns", "cells"), [("labels,true_labels", "a,b"), ("label,categories", "a,b"), ("label,a,b", "1,1,0")]
)
def test_two_columns_of_labels_that_differ(tmp_path, columns, cells):
    path = save(tmp_path, f"logit_a,logit_b,{columns}\n1,2,{cells}\n")
    with pytest.raises(ValueError, match="could be the true labels, and they differ: say which with --label-column"):
        read(path)
    assert read(path, label_column=columns.partition(",")[2])[1].target.sum() == 1


def probabilities(folder, form="names", rows=300, **extra):
    random = np.random.default_rng(0)
    chances = random.uniform(0, 0.6, (rows, 3)) * [1, 1, 1e-6]
    truth = random.random(chances.shape) < chances
    labels = {
        "names": lambda row: {"labels": [name for name, on in zip("abc", row, strict=True) if on]},
        "numbers": lambda row: {"labels": np.flatnonzero(row).tolist()},
        "marks": lambda row: {f"label_{name}": int(on) for name, on in zip("abc", row, strict=True)},
    }[form]
    outputs = ({f"prob_{name}": p for name, p in zip("abc", row, strict=True)} for row in chances.tolist())
    records = (extra | each | labels(row) for each, row in zip(outputs, truth, strict=True))
    return save(folder, as_jsonl(records)), truth


@pytest.mark.parametrize("form", ["names", "numbers", "marks"])
def test_summaries_of_the_probabilities_are_no_labels(tmp_path, form):
    path, truth = probabilities(tmp_path, form, prob_max=0.6, prob_Top_1=0.6, prob_source="forest", logit_mean=-1)
    layout, rows = read(path)
    assert (layout.names, rows.target.tolist()) == (["a", "b", "c"], truth.tolist())
    assert read(path, Layout(**vars(layout.usage()), kind=layout.kind, names=layout.names))[1].preds.equal(rows.preds)


def test_a_label_may_have_the_name_of_a_summary_and_occur_late(tmp_path):
    path = save(tmp_path, "prob_a,prob_entropy,labels\n" + "0.9,0.01,a\n" * 1500 + "0.1,0.9,Entropy\n")
    assert read(path)[0].names == ["a", "entropy"]


def test_a_likely_label_that_no_row_has_is_refused_unless_it_is_named(tmp_path):
    path, _ = probabilities(tmp_path, prob_escalation=0.4)
    with pytest.raises(ValueError, match=r"'prob_escalation' in .* is often high, but no row has that label"):
        read(path)
    assert read(path, probabilities="prob_*")[0].names == ["escalation", "a", "b", "c"]


def test_a_label_without_its_column_is_unknown(tmp_path):
    path = save(tmp_path, "logit_a,logit_b,label_a\n1,2,1\n")
    with pytest.raises(ValueError, match="no 0/1 column for 'b', so that label is unknown"):
        read(path)
    assert read(path, label_column="label_*")[1].target.tolist() == [[True, False]]


def test_named_columns_are_not_paired_by_position(tmp_path):
    path = numbered(tmp_path, "pred_b,pred_a,seen_x,seen_y")
    for flag in None, "pred_*":
        with pytest.raises(ValueError, match="no names for its outputs"):
            read(path, NO_NAMES, with_truth=False, predictions=flag)
    assert read(path, NO_NAMES, with_truth=False, predictions="pred_a,pred_b")[1].preds.tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="cannot pair"):
        read(path, targets="seen_*")
    assert read(path, targets="seen_y,seen_x")[1].target.tolist() == [[3, 2]]
    for header, preds in ("pred_1,pred_0", [1, 0]), ("pred_a_std,pred_a", [1]):
        assert read(numbered(tmp_path, header), NO_NAMES, with_truth=False)[1].preds.tolist() == [preds]


def test_a_calibration_may_have_the_whole_names_of_a_data_frame(tmp_path):
    known = replace(NO_NAMES, names=["pred_a", "pred_b"], feature_columns=["age", "size"])
    _, rows = read(numbered(tmp_path, "pred_b,pred_a,target_a,target_b,feature_size,feature_age"), known)
    assert (rows.preds.tolist(), rows.target.tolist(), rows.features.tolist()) == ([[1, 0]], [[2, 3]], [[5, 4]])


def test_features_go_by_name_or_by_a_stated_order(tmp_path):
    path = numbered(tmp_path, "pred_a,pred_b,a,b,feature_y,feature_x,std_b,std_a")
    known = replace(NO_NAMES, names=["a", "b"], needs_features=True)
    with pytest.raises(ValueError, match="no names for its features"):
        read(path, known)
    with pytest.raises(ValueError, match="has the features 'u', 'v'"):
        read(path, replace(known, feature_columns=["u", "v"]), features="feature_*")
    assert read(path, known, features="feature_x,feature_y")[1].features.tolist() == [[5, 4]]
    assert read(path, features="std_*")[1].features.tolist() == [[7, 6]]


@pytest.mark.parametrize(
    ("header", "flags", "preds"),
    [
        ("lower_a,lower_b,upper_b,upper_a,a,b", {}, [[0, 3], [1, 2]]),
        ("pred_a_lower,pred_a_upper,pred_a,target_a", {}, [[0, 1]]),
        ("a_upper,a_lower,actual", {}, [[1, 0]]),
        ("yhat,yhat_lower,yhat_upper,y", {}, [[1, 2]]),
        ("q05_a,q05_b,q95_b,q95_a,a,b", {"lower": "q05_*", "upper": "q95_*"}, [[0, 3], [1, 2]]),
        ("p10,p90,actual", {"lower": "p10", "upper": "p90"}, [[0, 1]]),
    ],
)
def test_quantiles(tmp_path, header, flags, preds):
    path = numbered(tmp_path, header)
    layout, rows = read(path, inputs="quantiles", **flags)
    assert rows.preds.tolist() == [preds]
    known = Layout(**vars(layout.usage()), kind="quantiles", names=layout.names)
    assert read(path, known, with_truth=False)[1].preds.tolist() == [preds]


def test_quantiles_that_do_not_pair_up(tmp_path):
    with pytest.raises(ValueError, match="cannot pair the lower quantiles"):
        read(numbered(tmp_path, "lower_a,lower_b,upper_a,upper_c,a,b"), inputs="quantiles")
    with pytest.raises(ValueError, match="outputs of --score quantile"):
        read(numbered(tmp_path, "p,q,actual"), lower="p", upper="q")


def test_groups_match_as_labels_do(tmp_path):
    cells = ["north field", "North\u00a0Field", "7.0", "East", "EAST", "west", "West", "WEST"]
    path = save(tmp_path, as_csv([["pred", "site"], *([0, cell] for cell in cells)]))
    known = replace(NO_NAMES, group_column="site", groups=["North field", "7", "west", "West"])
    expected = ["North field", "North field", "7", "East", "East", "west", "West", "WEST"]
    assert read(path, known, with_truth=False)[1].groups.tolist() == expected


def test_times_keys_and_input_columns_come_with_the_rows(tmp_path):
    records = [{"pred": 0, "day": f"1970-01-0{day}", "shop": shop, "x": [day]} for day, shop in enumerate("aAb", 1)]
    options = TableOptions(time_column="day", split_by="shop")
    with open_rows(str(save(tmp_path, as_jsonl(records))), options, NO_NAMES, None, with_truth=False) as reader:
        shard = next(reader.shards())
        rows = reader.read(shard, np.array([False, True, True]))
        assert (rows.times.tolist(), rows.split_keys.tolist(), reader.has_dates) == ([86400, 172800], ["a", "b"], True)
        assert reader.input_columns(shard, rows, "shop,x") == {"shop": ["A", "b"], "x": ["[2]", "[3]"]}


def test_metadata_that_names_no_columns():
    predictor = ct.RecallPredictor().calibrate(np.ones((3, 1)) * 5, np.ones((3, 1)))
    predictor.metadata["feature_columns"] = 7
    with pytest.raises(ValueError, match="feature_columns=7, which names no columns"):
        Layout.of(predictor)


def test_a_label_that_is_spelled_otherwise_than_its_output_is_named(tmp_path):
    with pytest.raises(ValueError, match="unknown label 'fires' \\(did you mean 'fire'"):
        read(save(tmp_path, "prob_a,prob_fire,labels\n" + "0.9,0.9,a;fires\n" * 50))


def test_empty_texts_are_left_out_before_the_model_runs(tmp_path, capsys):
    model = SimpleNamespace(names=["a"], is_regressor=False, outputs=lambda texts, *_: torch.ones(len(texts), 1))
    path = str(save(tmp_path, "id,text,labels\nx,,a\ny,Smoke,a\n"))
    with open_rows(path, TableOptions(skip_empty_texts=True), Layout(), model, with_truth=True) as reader:
        rows = reader.read(next(reader.shards()))
    assert (rows.ids.tolist(), rows.texts.tolist(), len(rows.preds), len(rows.target)) == (["y"], ["Smoke"], 1, 1)
    assert "left out 1 row of" in capsys.readouterr().err
