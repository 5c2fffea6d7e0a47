"""The one registry of scores and rules. It imports no torch, so that `conformal-torch --help` is instant."""

import argparse
import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Flag:
    """A setting that the command offers. The method's constructor checks its value."""

    name: str
    help: str
    parse: Callable[[str], Any] | None = None
    """Turns the text into the value. Without it, the flag is a switch."""
    metavar: str | None = None
    setting: str | None = None
    """The constructor's argument, if it is not `name`."""
    needs_train: bool = False
    """Whether the setting must be 0 where there are no training labels."""
    keys_from: str = ""
    """The flag whose keys this one's must be among. Calibrating again keeps only such entries."""

    @property
    def option(self) -> str:
        """The flag as it is typed."""
        return f"--{self.name.replace('_', '-')}"


@dataclass(frozen=True)
class Method:
    """How to make a score, a rule, or a part of a score."""

    factory: str | type
    """The class, or its place in this package as `module:Class`."""
    task: str | None = None
    """`"labels"` or `"regression"`, or None for a method that serves both."""
    flags: tuple[Flag, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that belong to the method's name. A `Method` among them is made too."""
    optional_score: bool = False
    """Whether a rule gets a score only if `--score` names one."""

    @property
    def cls(self) -> Any:
        """The class itself, which is imported now."""
        return resolve_name(f"conformal_torch.{self.factory}") if isinstance(self.factory, str) else self.factory

    def parts(self) -> Iterator["Method"]:
        """Yields this method, and those that it is made of."""
        yield self
        for value in self.fixed.values():
            yield from value.parts() if isinstance(value, Method) else ()

    def all_flags(self) -> list[Flag]:
        """Lists the flags of this method and of its parts."""
        return [flag for part in self.parts() for flag in part.flags]

    def takes(self, argument: str) -> bool:
        """Says whether the constructor has this argument."""
        return argument in inspect.signature(self.cls).parameters

    def make(self, given: Mapping[str, Any], **known: Any) -> Any:
        """Makes the object from the flags that were `given`, and from those `known` arguments that it takes."""
        fixed = {name: value.make(given) if isinstance(value, Method) else value for name, value in self.fixed.items()}
        chosen = {flag.setting or flag.name: given[flag.name] for flag in self.flags if flag.name in given}
        return self.cls(**fixed, **chosen, **{name: value for name, value in known.items() if self.takes(name)})

    def flags_of(self, made: Any) -> dict[str, Any] | None:
        """Gives the flags with which `make` would give the settings of `made`, or None if it is another method."""
        if type(made) is not self.cls:
            return None
        changed = made.changed_settings()
        given: dict[str, Any] = {}
        for name, value in self.fixed.items():
            if isinstance(value, Method) and (of_part := value.flags_of(made.settings[name])) is not None:
                given |= of_part
            elif value != made.settings[name]:
                return None
        return given | {
            flag.name: changed[name] for flag in self.flags if (name := flag.setting or flag.name) in changed
        }


def word_or_number(text: str) -> str | float:
    """Reads a flag that takes a word, such as `auto`, or a number."""
    return text if text.isalpha() else int(text) if text.isdecimal() else float(text)


def numbers(text: str) -> float | list[float]:
    """Reads one number, or several that are joined by commas."""
    values = [float(each) for each in text.split(",")]
    return values[0] if len(values) == 1 else values


def label_groups(text: str) -> dict[str, Any]:
    """Reads `rare=zinc,lead;fire`, where a label alone is its own group, or a dict for names with these signs."""
    if text.lstrip().startswith("{"):
        try:
            return dict(ast.literal_eval(text.strip()))
        except SyntaxError as error:
            raise ValueError(text) from error
    parts = (part.partition("=") for part in text.split(";") if part.strip())
    lists: dict[str, list[str]] = {}
    for name, equals, labels in parts:
        lists.setdefault(name.strip(), []).extend((labels if equals else name).split(","))
    return {name: [label.strip() for label in labels if label.strip()] for name, labels in lists.items()}


def label_alphas(text: str) -> dict[str, float]:
    """Reads `rare=0.05;fire=0.01`, or a dict."""
    return {name: float(*at) if isinstance(at, list) else at for name, at in label_groups(text).items()}


_CONFIDENCE = Flag("confidence", "how sure it is that the error stays under --alpha (default: 0.9)", float, "SHARE")
_DEFERRED = Flag("deferred_alpha", "the level of the sets of deferred rows (default: --alpha)", float, "SHARE")
_RECALL = Flag("recall_alpha", "the share of true labels that may be called a no (default: --alpha)", float, "SHARE")
_GROUPS = Flag("label_groups", "labels with a promise of their own: 'rare=zinc,lead;fire'", label_groups, "GROUPS")
_ALPHAS = Flag(
    "label_alphas", "their own levels: 'fire=0.01' (default: --alpha)", label_alphas, "LEVELS", keys_from=_GROUPS.name
)


def parents_file(path: str) -> dict[str, Any]:
    """Reads a flag that names a file of labels and their parents."""
    try:
        return resolve_name("conformal_torch.io.parents:read_parents")(path)
    except (ValueError, OSError) as error:
        raise argparse.ArgumentTypeError(error) from error  # Of other errors, argparse shows no cause.


_PARENTS = Flag("parents", "answer with the labels' parents, from a table of label and parent", parents_file, "FILE")
_REQUIRED = Flag("require_parents", "rule out a label without its parent", parents_file, "FILE", setting="parents")
_ADAPTIVE = Flag("adaptive", "cover easy and hard rows about equally often")
_LIMITS = (
    Flag("lower_limit", "the least that the targets can be: one number, or one for each as in 0,5", numbers, "LIMIT"),
    Flag("upper_limit", "the most that the targets can be", numbers, "LIMIT"),
)
_OBJECTIVE = Flag("objective", "what to make small: mean_log_size (default) or mean_size", str, "AIM")
_PHI = Flag("phi", "log (default) or a power of the error", word_or_number)
_WEIGHT = Flag("weight", "the penalty for labels never seen together (default: 2)", float, needs_train=True)
_DENSITY = Flag("density", "aim for the smallest mean volume")
_NEIGHBORS = Flag("neighbors", "a count, a share or auto", word_or_number, "K")
_LOCAL_WEIGHT = Flag("local_weight", "the neighbours' share of the covariance", float, "SHARE")
_HALF_LIFE = Flag("half_life", "after this many labels an error counts half (default: 250)", float, "ROWS")
_FORMS = "what --features holds: covariance, scale_tril, std, variance, log_variance (default: the first)"
_FORM = Flag("covariance_form", _FORMS, str, "FORM", setting="form")


def _ellipsoid(covariance: str, *flags: Flag) -> Method:
    part = Method(f"regression.{covariance}", flags=flags)
    return Method("regression.ellipsoid_score:EllipsoidScore", "regression", (_DENSITY, *_LIMITS), {"covariance": part})


SCORES = {
    "interaction": Method("labelsets.interaction:InteractionScore", "labels", (_PHI, _WEIGHT)),
    "learned": Method("labelsets.learned.score:LearnedInteractionScore", "labels", (_ADAPTIVE,)),
    "single-label": Method("labelsets.single_label:SingleLabelScore", "labels"),
    "ellipsoid": _ellipsoid("covariance:GlobalCovariance"),
    "local-ellipsoid": _ellipsoid("local_covariance:LocalCovariance", _NEIGHBORS, _LOCAL_WEIGHT),
    "learned-ellipsoid": _ellipsoid("learned_covariance:LearnedCovariance"),
    "predicted-ellipsoid": _ellipsoid("predicted_covariance:PredictedCovariance", _FORM),
    "running-ellipsoid": _ellipsoid("running_covariance:RunningCovariance", _HALF_LIFE),
    "box": Method("regression.copula_score:CopulaScore", "regression", _LIMITS, {"normalized": False}),
    "normalized-box": Method("regression.copula_score:CopulaScore", "regression", _LIMITS, {"normalized": True}),
    "quantile": Method("regression.quantile_score:QuantileScore", "regression", _LIMITS),
    "auto": Method("auto.score:AutoScore", None, (_OBJECTIVE, *_LIMITS)),
}
"""The names that `--score` takes. The first one of each task is the plain one, for too few rows to choose by."""

WRAPPERS = {
    _PARENTS.name: Method("labelsets.hierarchy.scores:ParentScore", "labels", (_PARENTS,)),
    _REQUIRED.name: Method("labelsets.hierarchy.scores:HierarchyScore", "labels", (_REQUIRED,)),
}
"""Scores that go around the one that `--score` names, as their `base`. Each is chosen by the flag of its name."""

RULES = {
    "sets": Method("rules.split_conformal:ConformalPredictor"),
    "recall": Method("rules.recall:RecallPredictor", "labels", (_GROUPS, _ALPHAS), optional_score=True),
    "selective": Method("rules.selective:SelectivePredictor", "labels", (_CONFIDENCE, _DEFERRED)),
    "precision": Method("rules.precision:PrecisionPredictor", "labels", (_CONFIDENCE, _RECALL)),
    "online": Method("rules.online:OnlinePredictor"),
    "binary-relevance": Method("rules.binary_relevance:BinaryRelevancePredictor", "labels"),
}
"""The names that `--rule` takes. The first one is the default."""


def names_for(task: str, methods: Mapping[str, Method]) -> list[str]:
    """Lists those of `methods` that serve `task`."""
    return [name for name, method in methods.items() if method.task in (None, task)]


def flag_takers() -> dict[Flag, list[str]]:
    """Gives every method's flags, each with the names of the methods that take it."""
    takers: dict[Flag, list[str]] = {}
    for name, method in (SCORES | RULES).items():
        for flag in method.all_flags():
            takers.setdefault(flag, []).append(name)
    for wrapper in WRAPPERS.values():
        takers |= dict.fromkeys(wrapper.flags, names_for(str(wrapper.task), SCORES))
    return takers


def choose(given: Mapping[str, Any], task: str, kind: str) -> dict[str, Method]:
    """Gives the rule that the `given` flags name and, last, its score if it takes one. `kind` names the outputs."""
    chosen = {}
    for flag, methods in (("rule", RULES), ("score", SCORES)):
        names = names_for(task, methods)
        if (name := given.get(flag, names[0])) not in names:
            raise ValueError(f"--{flag} {name} does not apply to {kind}: choose from {', '.join(names)}")
        chosen[name] = methods[name]
    (rule_name, rule), (score_name, _) = chosen.items()
    if not rule.takes("score") or (rule.optional_score and "score" not in given):
        if "score" in given:
            raise ValueError(f"--rule {rule_name} judges each label on its own, and takes no --score")
        del chosen[score_name]
    for each, takers in flag_takers().items():
        if each.name in given and not set(takers) & set(chosen):
            needs = f"--{'score' if takers[0] in SCORES else 'rule'} {' or '.join(takers)}"
            owner = list(chosen)[-1 if takers[0] in SCORES else 0]
            raise ValueError(f"{each.option} does not apply to {owner}: it needs {needs}")
    if len(wrappers := [WRAPPERS[name].flags[0].option for name in WRAPPERS if name in given]) > 1:
        raise ValueError(f"give {' or '.join(wrappers)}, not both")
    return chosen


def build(chosen: Mapping[str, Method], given: Mapping[str, Any], **known: Any) -> Any:
    """Makes the predictor of what `choose` gave. It is neither fitted nor calibrated."""
    rule, *scores = chosen.values()
    if not scores:
        return rule.make(given, **known)
    score = scores[0].make(given, **known)
    for name in WRAPPERS.keys() & given.keys():
        score = WRAPPERS[name].make(given, base=score)
    return rule.make(given, score=score)


def flags_of(predictor: Any) -> dict[str, Any]:
    """Gives the flags that would make `predictor` again. A method that is not registered has none."""
    given: dict[str, Any] = {}
    score = predictor.score
    for wrapper in WRAPPERS.values():
        if (of_wrapper := wrapper.flags_of(score)) is not None:
            given, score = of_wrapper, score.base
    for flag, methods, made in (("rule", RULES, predictor), ("score", SCORES, score)):
        for name, method in methods.items():
            if (found := method.flags_of(made)) is not None:
                given |= {flag: name, **found}
    return given


def command_flags(predictor: Any) -> list[str]:
    """Words the flags that `calibrate` needs to keep a calibration's guarantee and its small regions."""
    task, words = predictor.score.task, []
    defaults: dict[str, Any] = {"rule": names_for(task, RULES)[0], "score": names_for(task, SCORES)[0]}
    defaults |= {flag.name: 0 for flag in flag_takers() if flag.needs_train}
    given = flags_of(predictor)
    if "rule" in given and RULES[given["rule"]].optional_score:
        del defaults["score"]
    given |= dict.fromkeys(WRAPPERS.keys() & given.keys(), "FILE")
    if predictor.group_sizes:
        given["group_column"] = predictor.usage.group_column or "group"
    for name, value in given.items():
        if value != defaults.get(name):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
