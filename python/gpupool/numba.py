"""gpupool as Numba's allocator. NUMBA_CUDA_MEMORY_MANAGER=gpupool.numba installs it too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from numba import cuda
from numba.cuda.cudadrv import driver

import gpupool

from . import _numba_reset, _peers
from ._errors import InvalidHandleError, OutOfMemoryError, UnsupportedError

__all__ = ["install"]

_CUDA_ERROR_OUT_OF_MEMORY = 2


def install() -> None:
    """Makes each device's default pool Numba's allocator. Call it before Numba uses a device."""
    contexts = [device.primary_context for device in driver.driver.devices.values()]
    late = any(c is not None and not isinstance(c.memory_manager, _Manager) for c in contexts)
    if late and driver._memory_manager is not _Manager:
        raise UnsupportedError(
            "gpupool cannot be installed, because Numba is already using a device: "
            "call gpupool.numba.install() first"
        )
    cuda.set_memory_manager(_Manager)


class _Manager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no streams, so freed memory is reused after all work in the context."""

    interface_version = 1

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _numba_reset.watch()
        if kwargs.get("context") is not None and not _peers.can_serve("Numba"):
            return driver.NumbaCUDAMemoryManager(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._opened: gpupool.Framework | None = None
        self._deferred: list[Callable[[], None]] = []

    @functools.cached_property
    def _pool(self) -> gpupool.Pool:
        return gpupool.default_pool(f"cuda:{int(self.context.device.id)}")

    def _framework(self) -> gpupool.Framework:
        if self._opened is None:
            self._opened = self._pool.new_framework("Numba")
        return self._opened

    def initialize(self) -> None:
        if self._opened is None:
            self._framework()
            # The base class frees pinned and managed memory in batches of a share of this.
            self.deallocations.memory_capacity = self._pool.info().total_bytes

    def memalloc(self, size: int) -> Any:
        framework = self._framework()
        try:
            ptr = framework.alloc_streamless(max(size, 1))
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(_CUDA_ERROR_OUT_OF_MEMORY, f"gpupool is {error}") from error
        # The key is not the address: a finalizer may come after a reset, and so after its reuse.
        key = object()

        def free() -> None:
            self.allocations.pop(key, None)
            if self.deallocations.is_disabled:
                self._deferred.append(free)
                return
            with contextlib.suppress(InvalidHandleError):  # a reset has freed it
                framework.free_later(ptr)

        context, pointer = weakref.proxy(self.context), ctypes.c_void_p(ptr)
        memory = driver.AutoFreePointer(context, pointer, size, finalizer=free)
        self.allocations[key] = memory
        return memory.own()

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        """Holds frees back, so that they give no allocation in the section cause to wait."""
        try:
            with super().defer_cleanup():
                yield
        finally:
            while self._deferred and not self.deallocations.is_disabled:
                self._deferred.pop()()

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(free=self._pool.available(), total=self._pool.info().total_bytes)

    def get_ipc_handle(self, memory: object) -> NoReturn:
        raise UnsupportedError(
            "gpupool's memory cannot be shared with another process: send array.copy_to_host()"
        )

    def reset(self) -> None:
        super().reset()
        if framework := self._opened:
            self._opened = None
            framework.close()
            with contextlib.suppress(InvalidHandleError):  # the device is being reset too
                self._pool.trim()


_numba_memory_manager = _Manager
