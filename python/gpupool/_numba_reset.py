"""Makes Numba's `cuda.close()` free the default pool, as it does every other allocator's memory.

Numba's memory manager cannot do that: it is also reset when the device is not, and a script that
uses Numba only to close the device never makes one.
"""

import contextlib
import ctypes
import functools
from types import ModuleType
from typing import Any

import gpupool

from ._startup._gpupool_after_import import after_import


@functools.cache
def watch() -> None:
    """Does not import Numba."""
    after_import("numba.cuda.cudadrv.driver", _wrap_reset)


@functools.cache
def _wrap_reset(driver: ModuleType) -> None:
    reset = driver.Device.reset

    @functools.wraps(reset)
    def close_pool_and_reset(device: Any) -> None:
        if device.primary_context is not None:
            # From its second reset on, Numba releases a count on the context that it never took.
            libcuda = ctypes.CDLL("libcuda.so.1")
            libcuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), int(device.id))
        with contextlib.suppress(gpupool.Error):  # a device is often reset because it has failed
            gpupool.close_default_pool(f"cuda:{int(device.id)}")
        reset(device)

    driver.Device.reset = close_pool_and_reset
