"""Where the model runs, and where regions are computed."""

import os

import torch


def choose_device(name: str | None) -> torch.device:
    """The named device, or else this rank's GPU, or else the CPU."""
    if name is None:
        gpu = torch.accelerator.current_accelerator(check_available=True)
        if gpu is None:
            return torch.device("cpu")
        return torch.device(gpu.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Torch raises each for some missing device.
        raise ValueError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error


def scoring_device(name: str | None) -> torch.device:
    """Scores are float64, which not every accelerator has."""
    device = choose_device(name)
    return device if device.type == "cuda" else torch.device("cpu")
