"""gpupool as PyTorch's CUDA allocator."""

import ctypes
import os
from pathlib import Path

from . import _library, _numba_reset
from ._errors import UnsupportedError

__all__ = ["install"]

_CONFLICTING_SETTINGS = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "it asks for no pool at all",
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "NCCL cannot register pages that move",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "NCCL cannot register pages that move",
}


def install() -> None:
    """Makes each device's default pool PyTorch's allocator, for pinned memory too.

    Call it before PyTorch starts CUDA.

    The first call on a machine compiles a small adapter, which takes a C++ compiler and some
    seconds, unless `python -m gpupool build-torch` has done so. Calling again does nothing. After
    an error, PyTorch is as it was.
    """
    # Under `python -m gpupool run`, importing the framework calls this function.
    import torch

    from . import _adapter

    target = _adapter.Torch(Path(torch.__file__).parent)
    for name, why in _CONFLICTING_SETTINGS.items():
        if os.environ.get(name, "0") not in ("", "0"):
            raise UnsupportedError(f"gpupool cannot be installed with {name} set: {why}")
    library = _library.find()
    replace_allocator = ctypes.CDLL(str(_adapter.build(target))).gpupool_torch_install
    replace_allocator.restype = ctypes.c_char_p
    if refusal := replace_allocator(os.fsencode(library)):
        raise UnsupportedError(f"gpupool cannot be installed, because {refusal.decode()}")
    _numba_reset.watch()
