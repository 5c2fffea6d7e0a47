"""What the command says about each row: a record for programs, or a few lines for a person."""

from argparse import Namespace

from conformal_torch.cli.answerers.base import Answerer, LabelAnswerer, Record
from conformal_torch.cli.answerers.label_sets import SetAnswerer
from conformal_torch.cli.answerers.per_label import BoxAnswerer, ListAnswerer
from conformal_torch.cli.answerers.regression import RegionAnswerer
from conformal_torch.core.predictor import Predictor
from conformal_torch.methods import rule_of

__all__ = ["Answerer", "LabelAnswerer", "Record", "answerer_for"]

_ANSWERERS: tuple[type[Answerer], ...] = (SetAnswerer, BoxAnswerer, ListAnswerer, RegionAnswerer)


def answerer_for(predictor: Predictor, names: list[str], arguments: Namespace, limit: int) -> Answerer:
    """`limit` is the most sets listed a row."""
    kind = next(each for each in _ANSWERERS if each.rule == rule_of(predictor))
    explain = getattr(arguments, "explain", False)
    if explain and kind is not SetAnswerer:
        raise ValueError(f"--explain is for label sets, but this calibration is for {kind.rule}")
    return kind(predictor, names, arguments.alpha, arguments.non_empty, limit, explain)
