"""Launching kernels."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsFloat

from . import _api, _calls
from ._convert import Fields
from ._errors import InvalidArgumentError
from ._stream import Stream

_READ, _WRITE, _INT, _FLOAT = (
    _api._ARG_KIND.number(kind, "kind") for kind in ("read", "write", "int", "float")
)


class Kernel(_api.KernelBase):
    __doc__ = _api.KernelBase.__doc__

    def launch(
        self,
        stream: Stream,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: _api.Use | SupportsFloat,
        shared_bytes: int = 0,
    ) -> None:
        """Queues the kernel on stream, taking and releasing the guards of its buffers.

        Each argument is `read(buffer)`, `write(buffer)`, an integer (an address too) or a float,
        and is narrowed to the size of the kernel's parameter.
        """
        fields = [_argument(arg) for arg in args]
        _calls.kernel_launch_with(
            self, stream, _dim(grid, "grid"), _dim(block, "block"), shared_bytes, fields
        )


def _dim(size: Any, name: str) -> Fields:
    if not hasattr(size, "__len__"):
        return size, 1, 1
    if not 1 <= len(size) <= 3:
        raise InvalidArgumentError(f"{name} has {len(size)} dimensions, not 1 to 3")
    return (*size, 1, 1)[:3]


def _argument(arg: Any) -> Fields:
    if isinstance(arg, _api.Use):
        return _WRITE if arg.write else _READ, arg.buffer, 0, 0.0
    if hasattr(arg, "__index__"):
        number = operator.index(arg)
        return _INT, None, number - 2**64 if 2**63 <= number < 2**64 else number, 0.0
    if hasattr(arg, "__float__"):
        return _FLOAT, None, 0, arg
    raise TypeError(
        "a kernel argument must be gpupool.read(buffer), gpupool.write(buffer) or a number, "
        f"not {type(arg).__name__}"
    )
