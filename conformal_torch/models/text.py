"""Runs a transformers sequence-classification model over texts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.console import some
from conformal_torch.core.errors import warn

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NO_STATED_WINDOW = 10**9  # A tokenizer without a limit reports 10^30.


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


class TextModel:
    """A model and its tokenizer, in evaluation mode. No code that comes with it is run."""

    def __init__(self, name: str, device: torch.device, batch_size: int, max_length: int | None) -> None:
        self.name = name
        self.module, self._tokenizer = _load(name)
        self.module.to(device).eval()
        config = self.module.config
        if sorted(config.id2label) != list(range(config.num_labels)):
            raise ValueError(f"id2label in the config.json of {name} must number the labels from 0, without gaps")
        self.names = [str(config.id2label[index]) for index in range(config.num_labels)]
        self.is_regressor = config.problem_type == "regression"
        if config.problem_type == "single_label_classification":
            warn(f"{name} is a single-label classifier: coverage holds, but sets will be larger than they need be")
        window = self._window()
        if max_length and window and max_length > window:
            raise ValueError(f"{name} reads at most {window} tokens, so --max-length cannot be {max_length}")
        self.max_length = max_length or window
        # Without a padding token that the model knows of, it cannot tell where a shorter text ends.
        can_pad = self._tokenizer.pad_token is not None and getattr(config, "pad_token_id", None) is not None
        self._batch_size = batch_size if can_pad else 1

    def outputs(self, texts: Sequence[str], kind: str, places: Sequence[str]) -> Tensor:
        """Gives the `kind` of output as `[B, c]` on the CPU, with long texts cut. `places` name them in an error."""
        outputs = torch.empty(len(texts), len(self.names))
        # Texts of like length need the least padding.
        order = sorted(range(len(texts)), key=lambda row: -len(texts[row]))
        for start in range(0, len(texts), self._batch_size):
            rows = order[start : start + self._batch_size]
            tokens = self._tokenizer(
                [texts[row] for row in rows],
                padding=len(rows) > 1,
                truncation=self.max_length is not None,
                max_length=self.max_length,
                return_tensors="pt",
            )
            try:
                with torch.no_grad():
                    outputs[rows] = self.module(**tokens.to(self.module.device)).logits.float().cpu()
            except torch.OutOfMemoryError:
                raise MemoryError(f"{len(rows)} texts at once do not fit on the GPU: lower --batch-size") from None
            except (IndexError, RuntimeError) as error:
                raise ValueError(f"{self.name} fails on a text ({error}): is its tokenizer the right one?") from error
        if broken := outputs.isnan().any(dim=1).nonzero().flatten().tolist():
            raise ValueError(f"{places[broken[0]]}: the model gives NaN for this text; are its weights sound?")
        return outputs.double().sigmoid() if kind == "probabilities" else outputs

    def _window(self) -> int | None:
        positions = getattr(self.module.config, "max_position_embeddings", None)
        for name, part in self.module.named_modules():
            if positions and name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
                positions -= part.padding_idx + 1  # RoBERTa's family counts positions from after the padding token.
                break
        limits = [limit for limit in (self._tokenizer.model_max_length, positions) if limit and limit > 0]
        return min(limits) if limits and min(limits) < _NO_STATED_WINDOW else None


def _load(name: str) -> tuple[Any, Any]:
    on_hub = is_hub_name(name)
    if not on_hub and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json, so it is not a transformers model folder")

    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from transformers.utils import logging

    verbosity, showed_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # What its loading report would say is checked below.
    if not on_hub:
        logging.disable_progress_bar()
    try:
        module, loading = AutoModelForSequenceClassification.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, weights_only=True
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # A damaged file raises whatever the library that parses it happens to.
        what = f"{name} is not a folder here, and cannot be loaded from the hub" if on_hub else f"cannot load {name}"
        raise ValueError(f"{what}: {type(error).__name__}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if showed_progress:
            logging.enable_progress_bar()
    if mismatched := sorted(key for key, *_ in loading["mismatched_keys"]):
        raise ValueError(f"the weights {some(mismatched)} of {name} have other shapes than its config.json says")
    if loading["missing_keys"]:
        raise ValueError(
            f"{name} has no weights for {some(sorted(loading['missing_keys']))}, so its outputs would be random: "
            "train it as a classifier first"
        )
    # Given only a config, transformers makes up a tokenizer that reads every word as unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name} has no tokenizer: save it there with tokenizer.save_pretrained")
    return module, tokenizer
