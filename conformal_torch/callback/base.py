"""A base class that the Trainers of both Lightning packages accept."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytorch_lightning

if TYPE_CHECKING or find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """A callback of both packages, because each refuses one that derives only from the other's."""
