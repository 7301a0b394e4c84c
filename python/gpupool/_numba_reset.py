"""Makes Numba's `cuda.close()` free the default pool, as it does every other allocator's memory.

Numba's memory manager cannot do that: it is also reset when the device is not, and a script that
uses Numba only to close the device never makes one.
"""

import contextlib
import functools
from types import ModuleType
from typing import Any

import gpupool


@functools.cache
def watch(driver: ModuleType) -> None:
    """Takes the module numba.cuda.cudadrv.driver."""
    reset = driver.Device.reset

    @functools.wraps(reset)
    def close_pool_and_reset(device: Any) -> None:
        with contextlib.suppress(gpupool.Error):  # a device is often reset because it has failed
            gpupool.close_default_pool(f"cuda:{int(device.id)}")
        reset(device)

    driver.Device.reset = close_pool_and_reset
