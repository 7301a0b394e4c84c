"""Makes the GPU as small as a benchmark wants it."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def device_with_only(nbytes: int) -> Iterator[None]:
    """Takes the rest of the device, since allocators do not agree on what a fraction limits."""
    driver, ballast = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    excess = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - nbytes
    if status := driver.cuMemAlloc_v2(ctypes.byref(ballast), ctypes.c_size_t(excess)):
        raise RuntimeError(f"could not take {excess} bytes: CUDA error {status}")
    try:
        yield
    finally:
        driver.cuMemFree_v2(ballast)
