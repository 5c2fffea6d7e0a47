"""Scores and predictors as tensors and built-in types, which is all that `weights_only=True` loads."""

import json
from functools import reduce
from typing import Any

from conformal_torch.core.keys import text_key
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.score import Score
from conformal_torch.core.state import Encoded, Storable, decode, encode
from conformal_torch.core.storage import FORMAT_VERSION, rows_need_consent


def pack(value: Storable, *, store_rows: bool = True) -> dict[str, Any]:
    """Takes `value` apart, or raises `ValueError` if it cannot be stored. A function leaves only its place."""
    encoded = encode(value)
    if encoded.holder_of_rows and not store_rows:
        raise ValueError(rows_need_consent(encoded.holder_of_rows))
    return {
        "format_version": FORMAT_VERSION,
        "tree": json.dumps(encoded.tree),
        "tensors": encoded.tensors,
        "functions": list(encoded.functions),
    }


def unpack(packed: dict[str, Any], live: Any) -> Any:
    """What was packed, with the functions (a callable `phi`) that `live` has in the same places."""
    if packed["format_version"] > FORMAT_VERSION:
        raise ValueError("the checkpoint's calibration has a newer format: upgrade conformal_torch")
    functions: dict[str, Any] = {}
    for place in packed["functions"]:
        function: Any = reduce(lambda owner, name: getattr(owner, name, None), place.split("."), live)
        if not callable(function):
            raise ValueError(
                f"the calibration was made with a function as {place}, which a checkpoint cannot hold: create the "
                "callback with the same function"
            )
        functions[place] = function
    return decode(Encoded(json.loads(packed["tree"]), packed["tensors"], functions))


def settings_digest(score: Score) -> str | None:
    """Digests the settings of an unfitted score. A fitted one, or one that cannot be stored, gives None."""
    try:
        return None if score.is_fitted else str(text_key(json.dumps(encode(score).tree)))
    except ValueError:
        return None


def settings_differ(stored: Predictor, rule: Predictor) -> bool:
    """Whether `stored` is known to come from a score that was created with other arguments than that of `rule`."""
    digests = {stored.usage.score_settings, settings_digest(rule.score)}
    return len(digests) > 1 and None not in digests
