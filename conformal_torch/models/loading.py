"""Loads a transformers classifier, or a PEFT adapter with its base, and refuses one whose outputs would be random."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from conformal_torch.core.console import some

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ADAPTER_CONFIG = "adapter_config.json"
_LAST_LAYER = re.compile(r"\.(classifier|score|logits_proj|out_proj)\.weight$")


def is_hub_name(model: str) -> bool:
    """Whether `model` is to be looked up on the hub. Raises for what can only be a mistyped folder."""
    path = Path(model)
    if path.is_dir():
        return False
    if path.exists():
        raise ValueError(f"--model {model} is a file: give the folder that holds config.json and the weights")
    if not _HUB_NAME.fullmatch(model):
        raise FileNotFoundError(f"there is no model folder {model}")
    return True


def load_classifier(name: str) -> tuple[Any, Any]:
    """Gives the network and the tokenizer of a folder or a hub name. No code that comes with them is run."""
    on_hub = is_hub_name(name)
    if not on_hub and not any(Path(name, file).is_file() for file in ("config.json", _ADAPTER_CONFIG)):
        raise FileNotFoundError(f"{name} has no config.json, so it is not a transformers model folder")

    from transformers import AutoTokenizer

    failure = f"{name} is not a folder here, and cannot be loaded from the hub" if on_hub else f"cannot load {name}"
    with _quietly(show_downloads=on_hub):
        try:
            if not _has_whole_weights(name) and (adapter := _file(name, _ADAPTER_CONFIG)):
                network, tokenizer, mismatched, missing = _with_adapter(name, adapter)
            else:
                network, mismatched, missing = _network(name)
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # A damaged file raises whatever the library that parses it happens to.
            if isinstance(error, ModuleNotFoundError) and error.name == "peft":
                raise ValueError(f"{name} is a PEFT adapter, which needs another package: pip install peft") from None
            raise ValueError(f"{failure}: {type(error).__name__}: {error}") from error
    if mismatched:
        raise ValueError(f"the weights {some(mismatched)} of {name} have other shapes than its config.json says")
    if missing:
        raise ValueError(
            f"{name} has no weights for {some(missing)}, so its outputs would be random: "
            "train it as a classifier first, and save its head with it"
        )
    # Given only a config, transformers makes up a tokenizer that reads every word as unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name} has no tokenizer: save it there with tokenizer.save_pretrained")
    return network, tokenizer


def _network(name: str, **settings: Any) -> tuple[Any, list[str], list[str]]:
    """Gives a network, its weights that were stored in another shape, and those that were not stored."""
    from transformers import AutoModelForSequenceClassification

    network, loading = AutoModelForSequenceClassification.from_pretrained(
        name,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        trust_remote_code=False,
        weights_only=True,
        **settings,
    )
    for part in network.modules():
        if hasattr(getattr(part, "config", None), "return_dict"):
            part.config.return_dict = True
    return network, sorted(key for key, *_ in loading["mismatched_keys"]), sorted(loading["missing_keys"])


@torch.no_grad()
def _with_adapter(name: str, adapter_config: str) -> tuple[Any, Any, list[str], list[str]]:
    """The adapter is not merged, because the rounding of a merge would give each machine another fingerprint."""
    import peft
    from transformers import AutoConfig, AutoTokenizer

    stated = json.loads(Path(adapter_config).read_text(encoding="utf-8"))
    base, revision = stated.get("base_model_name_or_path") or "", stated.get("revision")
    if not Path(base, "config.json").is_file() and not _HUB_NAME.fullmatch(base):
        raise FileNotFoundError(f"there is no base model {base!r}: correct base_model_name_or_path in {adapter_config}")

    def source(file: str) -> dict[str, Any]:
        place, version = (name, None) if _file(name, file) else (base, revision)
        return {"pretrained_model_name_or_path": place, "revision": version, "trust_remote_code": False}

    config = AutoConfig.from_pretrained(**source("config.json"))
    tokenizer = AutoTokenizer.from_pretrained(**source("tokenizer_config.json"))
    # PEFT stores no config, so only the head says how many labels there are.
    stored = peft.load_peft_weights(name, device="cpu")
    widths = [len(weight) for key, weight in stored.items() if _LAST_LAYER.search(key)]
    if widths and min(widths) != config.num_labels:
        config.num_labels = min(widths)
    network, mismatched, missing = _network(base, config=config, revision=revision)
    unset = {*mismatched, *missing}
    for key, parameter in network.named_parameters():
        if key in unset:
            parameter.fill_(torch.nan)
    # Where tokens were added, PEFT stores the whole embedding.
    embedding = network.get_input_embeddings()
    path = next(key for key, part in network.named_modules() if part is embedding)
    for key, weight in stored.items():
        if key.endswith((f"{path}.weight", f"{path}.base_layer.weight")) and len(weight) != len(embedding.weight):
            network.resize_token_embeddings(len(weight), mean_resizing=False).weight.fill_(torch.nan)

    adapted = peft.PeftModel.from_pretrained(network, name, torch_device="cpu")
    missing = []
    for key, parameter in adapted.named_parameters():
        if ".original_module." in key:  # The head that the adapter's has replaced.
            parameter.nan_to_num_()
        elif parameter.isnan().any():
            missing.append(key.removeprefix("base_model.model."))
    return adapted, tokenizer, [], missing


def _has_whole_weights(folder: str) -> bool:
    return any(any(Path(folder).glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))


def _file(name: str, file: str) -> str | None:
    """The path of a file of a folder or of a hub model, if it has one."""
    from transformers.utils import cached_file

    try:
        return cached_file(name, file)
    except OSError:
        return None


@contextmanager
def _quietly(show_downloads: bool) -> Iterator[None]:
    """Silences the loading report of transformers, all of which is checked here."""
    from transformers.utils import logging

    verbosity, showed_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not show_downloads:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if showed_progress:
            logging.enable_progress_bar()
