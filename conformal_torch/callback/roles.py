"""Which validation loader fits the score, which calibrates, and which evaluates."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytorch_lightning import Trainer

from conformal_torch.callback.lightning_internals import running_loaders

LoaderName = int | str
"""A loader's position, or its key in a dict of loaders."""

TRAINING_LOADER = "train"


@dataclass(frozen=True)
class Roles:
    """The `dataloader_idx` of each role."""

    calibration: int
    evaluation: int | None = None
    fit: int | None = None

    @property
    def loaders(self) -> list[int]:
        return [loader for loader in (self.fit, self.calibration, self.evaluation) if loader is not None]


def resolve_roles(
    trainer: Trainer, *, calibration: LoaderName | None, evaluation: LoaderName | None, fit: LoaderName | None
) -> Roles:
    """The roles in the running validation pass. Unless one is named, the first loader without a role calibrates."""
    count = len(running_loaders(trainer))
    if count == 1 and trainer.state.fn == "validate":
        return Roles(calibration=0)  # Recalibration on a loader of its own, whatever the roles were in training.
    loaders = trainer.val_dataloaders
    names = list(loaders) if isinstance(loaders, Mapping) and len(loaders) == count else []

    def position(role: str, name: LoaderName | None) -> int | None:
        if name is None or (name == TRAINING_LOADER and role == "fit" and name not in names):
            return None
        if name in names:
            return names.index(name)
        if isinstance(name, int) and 0 <= name < count:
            return name
        raise ValueError(f"{role}_loader is {name!r}, but the validation loaders are {names or list(range(count))}")

    named = [position("calibration", calibration), position("evaluation", evaluation), position("fit", fit)]
    calibrating = named[0] if named[0] is not None else next((at for at in range(count) if at not in named), None)
    if calibrating is None:
        raise ValueError("every validation loader fits or evaluates, so none is left to calibrate: add one")
    roles = Roles(calibrating, named[1], named[2])
    if len(set(roles.loaders)) < len(roles.loaders):
        raise ValueError("fit_loader, calibration_loader and evaluation_loader must be different loaders")
    return roles
