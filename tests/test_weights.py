import copy

import pytest
import torch
from torch import nn

import conformal_torch as ct
from conformal_torch.weights import check_weights, fingerprint, record_weights


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.Linear(128, 3))


def recorded(model):
    predictor = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(3, 3))).calibrate_scores(torch.arange(20))
    return record_weights(predictor, model)


CHANGES = {
    "one value by one bit": lambda model: (
        model[0].weight[77, 13].copy_(model[0].weight[77, 13].nextafter(torch.ones(())))
    ),
    "every sign": lambda model: model[0].weight.neg_(),
    "two labels swapped": lambda model: model[2].weight.copy_(model[2].weight[[1, 0, 2]]),
    "columns reversed": lambda model: model[0].weight.copy_(model[0].weight.flip(1)),
    "a running mean": lambda model: model[1].running_mean.add_(0.1),
    "rounding to bfloat16": lambda model: model.bfloat16(),
    "an adapter added": lambda model: model.append(nn.Linear(3, 3)),
    "a layer dropped": lambda model: model.pop(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_weights_are_refused(change):
    model = network()
    predictor = recorded(model)
    with torch.no_grad():
        CHANGES[change](model)
    with pytest.raises(ct.StaleCalibrationError, match=r"other weights.*Calibrate again"):
        check_weights(predictor, model)


def test_names_wrappers_layout_and_wider_dtypes_do_not_matter():
    model = network().bfloat16()
    same = [nn.ModuleDict({"renamed": model}), copy.deepcopy(model).float(), copy.deepcopy(model).double()]
    same[1][0].weight.data = same[1][0].weight.data.t().contiguous().t()
    same[2].register_buffer("cache", torch.rand(3), persistent=False)
    assert all(fingerprint(other) == fingerprint(model) for other in same)


def test_float64_weights_count_in_full():
    model = network().double()
    predictor = recorded(model)
    model[0].weight.data[0, 0] += 1e-12
    with pytest.raises(ct.StaleCalibrationError):
        check_weights(predictor, model)


def test_unusual_tensors_have_a_fingerprint():
    model = nn.LazyLinear(3)
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("complex", torch.ones(2, dtype=torch.complex64))
    model.register_buffer("mask", torch.ones(2, dtype=torch.bool))
    model.register_buffer("nothing", torch.empty(0))
    assert len(set(fingerprint(model))) == 4
    with pytest.raises(ValueError, match="meta device"):
        fingerprint(nn.Linear(2, 2, device="meta"))


def test_the_stored_digest_never_changes():
    model = nn.Linear(100, 30, bias=False)
    model.weight.data = torch.arange(3000.0).reshape(30, 100)
    assert fingerprint(model) == ["p:c9e819d0da8d6d8b"]


def test_exporting_a_wrapped_transformers_model_keeps_its_calibration(tmp_path):
    from transformers import BertConfig, BertForMaskedLM  # This head is tied to the embeddings.

    config = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    wrapper = nn.ModuleDict({"model": BertForMaskedLM(config), "loss": nn.BCEWithLogitsLoss(pos_weight=torch.rand(3))})
    recorded(wrapper).save(tmp_path / "conformal.safetensors")
    wrapper["model"].save_pretrained(tmp_path)
    predictor, exported = ct.load(tmp_path / "conformal.safetensors"), BertForMaskedLM.from_pretrained(tmp_path)
    check_weights(predictor, exported)
    exported.bert.embeddings.word_embeddings.weight.data[7, 2] += 1e-3
    with pytest.raises(ct.StaleCalibrationError):
        check_weights(predictor, exported)
