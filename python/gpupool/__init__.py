"""gpupool owns GPU memory and the order in which streams may touch it. Start with `Pool`.

Importing the package does not load the library; the first call does.
"""

import importlib
from types import ModuleType

from . import _api, _errors
from ._api import *
from ._buffer import Buffer, Partitioned
from ._errors import *
from ._exports import CudaArray
from ._guard import Guard, read, write
from ._kernel import Kernel
from ._library import LibraryError
from ._pool import Pool
from ._region import Arena, Scope
from ._staging import StagedBytes, Transaction
from ._stream import Fence, Stream

__all__ = [
    "Arena",
    "Buffer",
    "CudaArray",
    "Fence",
    "Guard",
    "Kernel",
    "LibraryError",
    "Partitioned",
    "Pool",
    "Scope",
    "StagedBytes",
    "Stream",
    "Transaction",
    "read",
    "write",
]
__all__ += _api.__all__
__all__ += _errors.__all__

# Tracebacks and help() then say gpupool.Buffer, not gpupool._buffer.Buffer.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    """Lets `gpupool.torch.install()` and its kin follow a plain `import gpupool`."""
    if name not in ("cupy", "numba", "torch"):
        raise AttributeError(f"module 'gpupool' has no attribute {name!r}")
    return importlib.import_module(f"gpupool.{name}")
