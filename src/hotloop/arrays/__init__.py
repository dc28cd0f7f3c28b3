"""What users call: argument checks and promotion, then one recorded op."""

# The tensor's methods and the array functions refer to each other; starting here resolves that.
from hotloop.arrays.tensor import Tensor

__all__ = ["Tensor"]
