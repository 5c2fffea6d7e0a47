"""Where the model runs, and where regions are computed."""

import os

import torch


def choose_device(name: str | None) -> torch.device:
    """The named device, or else a GPU, or else the CPU. A GPU without a number is that of this process's local rank."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu is not None and name in (None, gpu.type):
        return torch.device(gpu.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    try:
        return torch.zeros(1, device="cpu" if name is None else name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Torch raises each for some missing device.
        raise ValueError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error


def scoring_device(name: str | None) -> torch.device:
    """Scores are float64, which not every accelerator has."""
    device = choose_device(name)
    return device if device.type == "cuda" else torch.device("cpu")
