"""Whether the GPUs that this process sees can all reach each other's memory."""

import ctypes
import functools
import itertools
import warnings


@functools.cache
def can_serve(framework: str) -> bool:
    """Reports whether a framework that copies between GPUs with plain copies can use the pool.

    Those fail on mapped memory unless the two GPUs are peers. This starts CUDA.
    """
    driver, count, reaches = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return True  # opening the pool reports the error
    for pair in itertools.permutations(range(count.value), 2):
        if driver.cuDeviceCanAccessPeer(ctypes.byref(reaches), *pair) == 0 and not reaches.value:
            warnings.warn(
                f"{framework} keeps its own allocator, because it could not copy gpupool's memory "
                f"between GPUs {pair[0]} and {pair[1]}, which have no peer access. To use gpupool, "
                "leave one of them out of CUDA_VISIBLE_DEVICES.",
                stacklevel=2,
            )
            return False
    return True
