"""Every use of Lightning's private names, so that a new release of it needs checking in this file alone."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import CombinedLoader

_SKIP_WITHOUT_LOADERS = property(lambda loop: not loop.max_batches)


def running_loaders(trainer: Trainer) -> list[Any]:
    """Gives the loaders of the running pass, or of a training's validation, with Lightning's samplers in place."""
    combined: Any = (
        trainer.fit_loop.epoch_loop.val_loop if trainer.training else trainer._evaluation_loop
    )._combined_loader
    if combined is None:
        return []
    return list(combined.flattened) if combined._mode == "sequential" else [combined]


def training_loader(trainer: Trainer) -> Any:
    """Gives the training loader, also before a training has begun, or None if there is none."""
    loaders, source = trainer.train_dataloader, trainer.fit_loop._data_source
    if loaders is None:
        if source.instance is None or not source.is_defined():
            return None
        loaders = source.dataloader()
    flat = (loaders if hasattr(loaders, "flattened") else CombinedLoader(loaders)).flattened
    return flat[0] if len(flat) == 1 else loaders


def prepared_batch(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """Casts and moves a batch as the Trainer's own loops do."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def kept_checkpoint(trainer: Trainer) -> tuple[str, Any] | None:
    """Gives the path of the best checkpoint and a value that changes when it is saved, or None without checkpoints."""
    savers: list[Any] = [each for each in trainer.checkpoint_callbacks if hasattr(each, "best_model_path")]
    if not savers:
        return None
    saver = next((each for each in savers if each.monitor), savers[0])
    # By identity, because comparing scores would wait for the GPU at every step.
    return saver.best_model_path, id(saver.best_model_score) if saver.monitor else saver._last_global_step_saved


def shards_loaders(trainer: Trainer) -> bool:
    """Says whether the Trainer adds distributed samplers, and so takes loaders to be the same on all ranks."""
    return trainer._accelerator_connector.use_distributed_sampler


def starts_processes(trainer: Trainer) -> bool:
    """Says whether the ranks are spawned or forked, so that their state is lost when they end."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def cycles(loader: Any) -> bool:
    """Says whether `loader` is a CombinedLoader that repeats the rows of its shorter loaders."""
    return getattr(loader, "_mode", None) == "max_size_cycle"


def wrapped_sampler(sampler: Any) -> tuple[Any, list[int] | None]:
    """Gives the user's sampler inside Lightning's distributed one, and what this rank drew from it, or two Nones."""
    return getattr(sampler.dataset, "_sampler", None), getattr(sampler.dataset, "_sampler_list", None)


def include_empty_ranks(trainer: Trainer, module: LightningModule) -> list[tuple[Any, type]]:
    """Makes a rank whose loaders have length 0 run its hooks, and returns the loops changed, with their old classes.

    Lightning allows such loaders on request, but then skips the whole loop on that rank, and the others wait for ever.
    """
    sources = (module, getattr(trainer, "datamodule", None))
    allowed = any(getattr(each, "allow_zero_length_dataloader_with_multiple_devices", False) for each in sources)
    if trainer.world_size == 1 or not allowed:
        return []
    loops: list[Any] = [
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
        trainer.predict_loop,
    ]
    changed = [(loop, type(loop)) for loop in loops if type(loop).skip is not _SKIP_WITHOUT_LOADERS]
    for loop, old in changed:
        loop.__class__ = type(old.__name__, (old,), {"skip": _SKIP_WITHOUT_LOADERS})
    return changed
