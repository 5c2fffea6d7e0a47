"""Writes docs/api.md from the docstrings: `python -m docs.make_api`."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator, Sized
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from conformal_torch.core.region import Region
from conformal_torch.regression.covariance import Covariance

PAGE = Path(__file__).with_name("api.md")
_PACKAGE = "conformal_torch"
# Top-level names are sorted into these by where they are defined.
_TOPICS = {"labelsets": "Label sets", "regression": "Regression", "rules": "Calibration rules"}
_SUBMODULES = {"callback": "Lightning", "metrics": "Metrics", "weights": "Weights", "plots": "Plots"}
# Not exported, but inherited from or returned by what is.
_ALSO = {
    "Core": ["core.columns.AnswerOptions"],
    "Label sets": [
        "labelsets.search.Count",
        "labelsets.sets.LabelBounds",
        "labelsets.sets.LabelPValues",
        "labelsets.explanation.Explanation",
    ],
    "Calibration rules": ["rules.label_boxes.LabelBoxes", "rules.cross_regions.CrossRegions"],
}
# What the package and the frameworks call, and callers do not.
_PLUMBING = {"state", "from_state", "forward", "set_dtype", "fingerprint", "takes_train_target"}
_PLUMBING |= {"covered", "outcomes", "lowest_thresholds", "p_value_of_scores", "has_p_values", "column", "usage"}
_PLUMBING |= {"remember", "changed_settings", "description", "penalises_pairs", "needs_several_models", "size_unit"}
_PLUMBING |= {"stated_inputs", "checked_outputs", "checked_labels", "shared_state", "label_stand_ins"}
_INTRODUCTION = """# API

<!-- Written by `python -m docs.make_api`. Edit the docstrings, not this page. -->

`ct` is `import conformal_torch as ct`. Shapes use `B` for rows, `c` for labels and `m` for targets. Inputs are tensors
or NumPy arrays of any real dtype, and results are tensors on the input's device. Bad arguments raise `ValueError`.

The examples run as tests. They assume `import torch`, `import numpy as np` and the name that they document."""


def sections() -> dict[str, dict[str, Any]]:
    """For each heading, its objects by the name that a caller writes."""
    found: dict[str, dict[str, Any]] = {title: {} for title in ("Core", *_TOPICS.values(), *_SUBMODULES.values())}
    package = import_module(_PACKAGE)
    for name in sorted(package.__all__, key=lambda name: (not name.endswith(("Predictor", "Score")), name)):
        thing = getattr(package, name)
        found[_TOPICS.get(thing.__module__.split(".")[1], "Core")][f"ct.{name}"] = thing
    for submodule, title in _SUBMODULES.items():
        module = import_module(f"{_PACKAGE}.{submodule}")
        own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            found[title][f"{module.__name__}.{name}"] = getattr(module, name)
    for title, paths in _ALSO.items():
        for path in paths:
            module_name, name = path.rsplit(".", 1)
            found[title][name] = getattr(import_module(f"{_PACKAGE}.{module_name}"), name)
    return found


def markdown(docstring: str) -> str:
    """Fences the examples, and makes a list of an `Args:` block."""
    paragraphs = inspect.cleandoc(docstring).split("\n\n")
    for place, paragraph in enumerate(paragraphs):
        if paragraph.startswith("Args:\n"):
            arguments = textwrap.dedent(paragraph.removeprefix("Args:\n"))
            paragraphs[place] = re.sub(r"^(\w[\w, ]*):", r"- `\1`:", arguments, flags=re.M).replace("\n    ", "\n  ")
        elif paragraph.startswith(">>>"):
            paragraphs[place] = f"```pycon\n{paragraph}\n```"
    return "\n\n".join(paragraphs)


def arguments(function: Any) -> str:
    """The signature without `self`, and without annotations: the docstrings give shapes, which say more."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def attributes(owner: type) -> Iterator[tuple[str, str]]:
    """The attributes that have a docstring, which Python does not keep."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner)))):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for assignment, text in itertools.pairwise(body):
            match assignment, text:
                case ast.Assign(targets=[name]) | ast.AnnAssign(target=name), ast.Expr(ast.Constant(str(docstring))):
                    yield ast.unparse(name).removeprefix("self."), docstring


def members(owner: type, listed: list[Any]) -> Iterator[str]:
    """A list item for each documented member, except arguments and those of a base class that has its own entry."""
    entries: dict[str, tuple[str, str]] = {}
    for base in owner.__mro__:
        if not base.__module__.startswith(_PACKAGE) or (base is not owner and base in listed):
            break
        for name, docstring in attributes(base):
            entries.setdefault(name, (name, docstring))
        for name, member in vars(base).items():
            if isinstance(member, property | cached_property) and member.__doc__:
                entries.setdefault(name, (name, member.__doc__))
            elif inspect.isfunction(member) and member.__doc__:
                entries.setdefault(name, (name + arguments(member), member.__doc__))
        if issubclass(base, tuple) or "__dataclass_fields__" in vars(base):
            for name in inspect.get_annotations(base):
                if not issubclass(owner, Region):
                    entries.setdefault(name, (name, ""))
    explained = re.findall(r"^- `(\w+)`:", markdown(owner.__doc__ or ""), flags=re.M)
    for name, (usage, docstring) in entries.items():
        if not name.startswith("_") and name not in _PLUMBING and name not in explained:
            yield f"- `{usage}`: {textwrap.indent(markdown(docstring), '  ').strip()}".removesuffix(": ")


def entry(name: str, thing: Any, listed: list[Any]) -> Iterator[str]:
    yield f"### {thing.__name__}"
    made_by_callers = name != thing.__name__ and not inspect.isabstract(thing)
    if inspect.isfunction(thing):
        yield f"`{name}{arguments(thing)}`"
    elif made_by_callers and not issubclass(thing, Sized | Exception):  # Results and errors come from the package.
        yield f"`{name}{arguments(thing.__init__)}`"
    yield markdown(thing.__doc__)
    if inspect.isclass(thing) and not issubclass(thing, Covariance):  # Only its score calls a covariance.
        if items := "\n".join(members(thing, listed)):
            yield items
        for base in (base for base in thing.__mro__[1:] if base in listed):
            yield f"It also has everything of {link(base)}."


def link(thing: Any) -> str:
    return f"[{thing.__name__}](#{thing.__name__.lower()})"


def page() -> str:
    found = sections()
    listed = [thing for things in found.values() for thing in things.values()]
    contents = [f"| {title} | {', '.join(map(link, things.values()))} |" for title, things in found.items()]
    blocks = [_INTRODUCTION, "\n".join(["| Topic | Names |", "| --- | --- |", *contents])]
    for title, things in found.items():
        blocks.append(f"## {title}")
        for name, thing in things.items():
            blocks.extend(entry(name, thing, listed))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
