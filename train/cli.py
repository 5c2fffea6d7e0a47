"""`python -m train fit --config FILE`: LightningCLI's `fit`, followed by calibration, a test and the export."""

import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from conformal_torch import methods
from conformal_torch.core.console import plain_warnings, printable, say
from conformal_torch.core.score import Score
from train.conformal import build_predictor
from train.data import SplitData
from train.finish import files_of, finish, summary
from train.model import Model
from train.run_folder import RunFolder

# In place of the generated one, whose seventy lines would bury each error.
_USAGE = "python -m train fit --config FILE [--config OVERLAY] [--data.path FILE] [--SECTION.SETTING VALUE ...]"
# The command's flags for splitting mean the same here.
_SPLIT_FLAGS = {
    f"--{name.replace('_', '-')}": f"--data.splits.{name}"
    for name in ("order", "time_column", "date_format", "gap", "split_by")
}
_TRAINER_DEFAULTS = {
    "max_epochs": 20,
    "default_root_dir": "runs/default",
    "enable_model_summary": False,
    "log_every_n_steps": 10,
}


class TrainingCLI(LightningCLI):
    """Adds the `conformal` and `checkpoint` sections, and the step after `fit`."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        # Testing and predicting are the job of `conformal-torch`, on the exported folder.
        return {"fit": LightningCLI.subcommands()["fit"]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--conformal.score", type=Score | None, default=None, help="A score's class. The default is AutoScore.")
        add("--conformal.alpha", type=float, default=0.1, help="The level of the test, and the default later.")
        add("--conformal.rule", choices=list(methods.RULES), default="sets", help="What is promised.")
        add("--conformal.settings", type=dict[str, Any], default={}, help="The rule's arguments, such as confidence.")
        add("--conformal.store_rows", type=bool, default=False, help="Allows a score that stores its fitting rows.")
        add("--force", action="store_true", help="Replaces files in the run's folder that no run wrote.")
        parser.add_lightning_class_args(ModelCheckpoint, "checkpoint")
        parser.set_defaults({"checkpoint.monitor": "validation/loss"})
        for names in ("target_names", "feature_names"):
            parser.link_arguments(f"data.{names}", f"model.init_args.{names}", apply_on="instantiate")

    def before_fit(self) -> None:
        """Refuses now what would otherwise fail after the training."""
        model, data, conformal = self.model, self.datamodule, self.config_init["fit.conformal"]
        if model.task != data.task:
            raise ValueError(
                f"{type(model).__name__} is for {model.task}, but {type(data).__name__} is for {data.task}"
            )
        self._predictor = build_predictor(data, conformal.score, conformal.rule, conformal.settings, conformal.alpha)
        if self._predictor.score.stores_rows and not conformal.store_rows:
            raise ValueError(
                "this score keeps the features and errors of every validation row, so whoever gets the model's folder "
                "can read them. Allow that with --conformal.store_rows true, or take the default score, which keeps "
                "none, with --conformal.score null"
            )
        if self.trainer.precision.endswith("-true") and self.trainer.precision != "32-true":
            raise ValueError(
                f"the model is exported in float32, so trainer.precision cannot be {self.trainer.precision}: "
                "use 32-true, bf16-mixed or 16-mixed"
            )
        self._folder = RunFolder(self.trainer.default_root_dir, self.config["fit.force"])
        if not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._folder.check(files_of(model, data), data.source)
            self._folder.check_config(Path(self.trainer.log_dir or self._folder.path, "config.yaml"))

    def after_fit(self) -> None:
        trainer = self.trainer
        trainer.strategy.barrier()  # The best checkpoint is on disk before any rank leaves.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            store_rows = self.config["fit.conformal.store_rows"]
            results = finish(trainer, self.model, self.datamodule, self._predictor, self._folder, store_rows)
            print(printable(summary(results, self._predictor.promise.name, trainer.default_root_dir)))


def main(arguments: list[str] | None = None) -> int:
    """Runs the command line, or `arguments` in its place, and returns the exit status."""
    transformers.logging.set_verbosity_error()  # It would report the new head as missing weights.
    with plain_warnings():
        # Batches are slices of tensors in memory, which worker processes would only slow down.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        warnings.filterwarnings("ignore", ".*smaller than the logging interval")  # True of any small file.
        warnings.filterwarnings("ignore", "the best checkpoint")  # The run's last step calibrates that one.
        warnings.filterwarnings("ignore", ".*tensorboardX")  # Without TensorBoard, the logs are CSV files.
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Between Lightning and torch; nothing a user can change.
        warnings.filterwarnings("ignore", ".*args parameter is intended")  # They are the command line's own.
        try:
            TrainingCLI(
                Model,
                SplitData,
                subclass_mode_model=True,
                subclass_mode_data=True,
                seed_everything_default=0,
                trainer_defaults=_TRAINER_DEFAULTS,
                auto_configure_optimizers=False,
                save_config_kwargs={"overwrite": True},
                parser_kwargs={"prog": "python -m train", "fit": {"usage": _USAGE}},
                args=list(map(_spelled_out, sys.argv[1:] if arguments is None else arguments)),
            )
        except (ValueError, OSError, MisconfigurationException) as error:
            say(f"error: {_unwrapped(error)}")
            return 1
    return 0


def _spelled_out(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return _SPLIT_FLAGS.get(flag, flag) + equals + value


def _unwrapped(error: BaseException) -> BaseException:
    """jsonargparse reports a constructor's error as a type mismatch, with a dump of all the arguments."""
    while error.__cause__ is not None and str(error).startswith("Does not validate against"):
        error = error.__cause__
    return error
