"""Runs PyTorch programs on Hotloop. Each gets PyTorch's result, or an error that says what is not supported."""

from hotloop.torch import internals  # isort: skip  # It checks PyTorch's version before anything relies on that.
from hotloop.torch import tensor, encoders, functions, gradients, history, reading, shortcuts  # noqa: F401  # isort: skip
from hotloop.torch import checkpointing, clipping, exporting, foreign_modes, optimizers, saving  # noqa: F401  # isort: skip
from hotloop.torch import handing_over  # noqa: F401  # isort: skip
from hotloop.torch.acceleration import accelerate, restore

internals.stop_being_a_sequence(tensor.Tensor)

__all__ = ["accelerate", "restore"]
