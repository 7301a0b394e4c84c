"""The default pools, behind the interface of CuPy's memory pool."""

from __future__ import annotations

import gc
import threading
import weakref
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory, get_current_stream
from cupy.cuda.runtime import getDevice

import gpupool

from ._blocks import Block, free_deferred
from ._errors import Error, InvalidArgumentError, OutOfMemoryError
from ._exports import LEGACY_STREAM, PER_THREAD_STREAM


class _StreamBlock(Block):
    """A block of a stream, whose CuPy object it keeps alive."""

    __slots__ = ("device", "origin")
    device: int
    origin: Any

    def free_on(self) -> gpupool.Stream | None:
        # The collector finalizes a cycle's objects in any order, whichever refers to which.
        if gc.is_finalized(self.origin) or gc.is_finalized(self.stream):
            return None
        # CuPy has no record_stream, so an array that is dropped under another stream may have been
        # used there. And a borrowed stream is known to exist only while it is current.
        try:
            return self.stream if get_current_stream(self.device) is self.origin else None
        except RuntimeError:  # CUDA is out of reach, as in a forked child
            return None


class _Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.pool = gpupool.default_pool(f"cuda:{index}")
        self._legacy = self.pool.wrap_stream(LEGACY_STREAM)
        self._streams: weakref.WeakKeyDictionary[Any, gpupool.Stream] = weakref.WeakKeyDictionary()

    def allocate(self, nbytes: int) -> Block:
        origin = get_current_stream(self.index)
        if origin.ptr == PER_THREAD_STREAM:
            return Block(self.pool, nbytes, None)
        stream = self._legacy if origin.ptr <= LEGACY_STREAM else self._streams.get(origin)
        if stream is None:
            stream = self._streams[origin] = self.pool.wrap_stream(origin.ptr)
        block = _StreamBlock(self.pool, nbytes, stream)
        block.device, block.origin = self.index, origin
        return block


class MemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """CuPy's interface to the current device's pool. The figures include other libraries' use."""

    def __init__(self) -> None:
        super().__init__()
        self._devices: dict[int, _Device] = {}
        self._opening = threading.Lock()

    def _open(self) -> _Device:
        index = getDevice()
        with self._opening:
            if index not in self._devices:
                cupy.cuda.runtime.memGetInfo()  # makes the context current, as cudaMalloc would
                device = _Device(index)
                if limit := cupy.cuda.MemoryPool().get_limit():  # from CUPY_GPU_MEMORY_LIMIT
                    device.pool.set_limit(limit)
                self._devices[index] = device
            return self._devices[index]

    def _pool(self) -> gpupool.Pool:
        free_deferred()
        return self._open().pool

    def malloc(self, size: int) -> Any:
        device = self._devices.get(getDevice()) or self._open()
        try:
            block = device.allocate(size)
        except Error as error:
            if not isinstance(error, OutOfMemoryError) and size < 2**62:
                raise
            used = self.total_bytes()
            raise cupy.cuda.memory.OutOfMemoryError(size, used, self.get_limit()) from error
        return MemoryPointer(UnownedMemory(block.ptr, size, block, device.index), 0)

    def free_all_blocks(self, stream: object = None) -> None:
        self._pool().trim()

    def n_free_blocks(self) -> int:
        """Counts the idle pages."""
        return self.free_bytes() // self._pool().info().page_bytes

    def used_bytes(self) -> int:
        return self._pool().stats().live_bytes

    def free_bytes(self) -> int:
        stats = self._pool().stats()
        return stats.reserved_bytes - stats.live_bytes

    def total_bytes(self) -> int:
        return self._pool().stats().reserved_bytes

    def get_limit(self) -> int:
        return self._pool().info().limit

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        if fraction is not None:
            if size is not None or not 0 <= fraction <= 1:
                raise InvalidArgumentError("give either a size or a fraction from 0 to 1")
            size = int(fraction * self._pool().info().total_bytes)
        self._pool().set_limit(size or 0)
