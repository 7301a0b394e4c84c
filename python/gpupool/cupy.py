"""gpupool as CuPy's allocator."""

import ctypes
import os

from ._errors import UnsupportedError

__all__ = ["install"]


def install() -> None:
    """Makes each device's default pool CuPy's allocator. Call it before CuPy allocates.

    `cupy.get_default_memory_pool()` then stands for that pool. Calling again does nothing.
    """
    # Under `python -m gpupool run`, importing the framework calls this function.
    import cupy

    from . import _cupy_captures, _numba_reset
    from ._cupy_pool import MemoryPool

    previous = cupy.get_default_memory_pool()
    if not isinstance(previous, MemoryPool):
        if _cuda_has_started() and previous.total_bytes():
            raise UnsupportedError(
                "gpupool cannot be installed, because CuPy has already allocated: "
                "call gpupool.cupy.install() first"
            )
        cupy._default_memory_pool = MemoryPool()
        _cupy_captures.watch(cupy._default_memory_pool)
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    _numba_reset.watch()


def _cuda_has_started() -> bool:
    """Asks without starting it, which would keep the process from forking."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
