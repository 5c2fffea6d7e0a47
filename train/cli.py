"""`python -m train fit --config FILE`: LightningCLI's `fit`, followed by calibration, a test and the export."""

import warnings

import torch
import transformers
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from conformal_torch.core.console import plain_warnings, printable, say
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.score import Score
from train.data import SplitData
from train.finish import finish, summary
from train.model import Model

# In place of the generated one, whose seventy lines would bury each error.
_USAGE = "python -m train fit --config FILE [--config OVERLAY] [--data.path FILE] [--SECTION.SETTING VALUE ...]"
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
        parser.add_subclass_arguments(Score, "conformal.score", required=True)
        parser.add_argument(
            "--conformal.alpha", type=float, default=0.1, help="The level of the test, and the default later."
        )
        parser.add_lightning_class_args(ModelCheckpoint, "checkpoint")
        parser.set_defaults({"checkpoint.monitor": "validation/loss"})
        for names in ("target_names", "feature_names"):
            parser.link_arguments(f"data.{names}", f"model.init_args.{names}", apply_on="instantiate")

    def before_fit(self) -> None:
        """Refuses now what would otherwise fail after the training."""
        exact_alpha(self.config["fit.conformal.alpha"])
        score = self.config_init["fit.conformal.score"]
        tasks = {type(part).__name__: part.task for part in (self.model, self.datamodule)}
        tasks[type(score).__name__] = "multi-label" if score.task == "labels" else "regression"
        if len(set(tasks.values())) > 1:
            listed = ", ".join(f"{name} is for {task}" for name, task in tasks.items())
            raise ValueError(f"the model, the data and the score must be for one task, but {listed}")
        if getattr(score, "inputs", "logits") != "logits":
            raise ValueError("the model gives logits, so the score's inputs must be logits")
        if self.trainer.precision.endswith("-true") and self.trainer.precision != "32-true":
            raise ValueError(
                f"the model is exported in float32, so trainer.precision cannot be {self.trainer.precision}: "
                "use 32-true, bf16-mixed or 16-mixed"
            )

    def after_fit(self) -> None:
        trainer = self.trainer
        trainer.strategy.barrier()  # The best checkpoint is on disk before any rank leaves.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            score, alpha = self.config_init["fit.conformal.score"], self.config["fit.conformal.alpha"]
            results = finish(trainer, self.model, self.datamodule, score, alpha)
            print(printable(summary(results, trainer.default_root_dir)))


def main(arguments: list[str] | None = None) -> int:
    """Runs the command line, or `arguments` in its place, and returns the exit status."""
    transformers.logging.set_verbosity_error()  # It would report the new head as missing weights.
    with plain_warnings():
        # Batches are slices of tensors in memory, which worker processes would only slow down.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        warnings.filterwarnings("ignore", ".*smaller than the logging interval")  # True of any small file.
        warnings.filterwarnings("ignore", ".*tensorboardX")  # Without TensorBoard, the logs are CSV files.
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Between Lightning and torch; nothing a user can change.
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
                args=arguments,
            )
        except (ValueError, OSError, MisconfigurationException) as error:
            say(f"error: {_unwrapped(error)}")
            return 1
    return 0


def _unwrapped(error: BaseException) -> BaseException:
    """jsonargparse reports a constructor's error as a type mismatch, with a dump of all the arguments."""
    while error.__cause__ is not None and str(error).startswith("Does not validate against"):
        error = error.__cause__
    return error
