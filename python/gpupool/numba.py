"""gpupool as Numba's allocator. NUMBA_CUDA_MEMORY_MANAGER=gpupool.numba installs it too."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, NoReturn

from numba import cuda
from numba.cuda.cudadrv import driver

import gpupool

from ._blocks import Block, free_deferred
from ._errors import OutOfMemoryError, UnsupportedError

__all__ = ["install"]

_CUDA_ERROR_OUT_OF_MEMORY = 2

_pools: dict[int, list[gpupool.Pool]] = {}
"""For each device, a pool for each context that Numba has had on it."""


def install() -> None:
    """Makes each device's default pool Numba's allocator. Call it before Numba uses a device."""
    contexts = [device.primary_context for device in driver.driver.devices.values()]
    if any(c is not None and not isinstance(c.memory_manager, _Manager) for c in contexts):
        raise UnsupportedError(
            "gpupool cannot be installed, because Numba is already using a device: "
            "call gpupool.numba.install() first"
        )
    cuda.set_memory_manager(_Manager)


def _pool_for_new_context(index: int) -> gpupool.Pool:
    # Numba gets a second context only after cuda.close() has reset the device. That destroyed the
    # earlier pool's events, so it can be neither used nor closed.
    earlier, name = _pools.setdefault(index, []), f"cuda:{index}"
    earlier.append(gpupool.Pool(name) if earlier else gpupool.default_pool(name))
    return earlier[-1]


class _Manager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no streams, so freed memory is reused after all work in the context."""

    interface_version = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pool: gpupool.Pool | None = None
        self._blocks: dict[object, Block] = {}

    @property
    def pool(self) -> gpupool.Pool:
        if self._pool is None:
            self._pool = _pool_for_new_context(int(self.context.device.id))
        return self._pool

    def initialize(self) -> None:
        if self._pool is None:
            # The base class frees pinned and managed memory in batches of a share of this.
            self.deallocations.memory_capacity = self.pool.info().total_bytes

    def memalloc(self, size: int) -> Any:
        try:
            block = Block(self.pool, max(size, 1), None)
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(_CUDA_ERROR_OUT_OF_MEMORY, f"gpupool is {error}") from error
        # The key is not the address: a finalizer may come after a reset, and so after its reuse.
        key, blocks, allocations = object(), self._blocks, self.allocations

        def free() -> None:
            blocks.pop(key, None)
            allocations.pop(key, None)

        pointer = ctypes.c_void_p(block.ptr)
        memory = driver.AutoFreePointer(weakref.proxy(self.context), pointer, size, finalizer=free)
        blocks[key], allocations[key] = block, memory
        return memory.own()

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(free=self.pool.available(), total=self.pool.info().total_bytes)

    def get_ipc_handle(self, memory: object) -> NoReturn:
        raise UnsupportedError(
            "gpupool's memory cannot be shared with another process: send array.copy_to_host()"
        )

    def reset(self) -> None:
        super().reset()
        self._blocks.clear()
        if self._pool is not None:
            free_deferred()
            self._pool.trim()


_numba_memory_manager = _Manager
