"""Tells the pool of CuPy's graph captures. CuPy has no hook for that, so its calls are wrapped."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cupy

from . import _peers
from ._cupy_pool import MemoryPool
from ._errors import Error, InvalidHandleError
from ._exports import PER_THREAD_STREAM

# The second is what `import cupy.cuda.runtime` makes: a copy of the first one's public names.
_RUNTIME_MODULES = "cupy_backends.cuda.api.runtime", "cupy.cuda.runtime"


class _Captures:
    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._ends: dict[tuple[int, int], Callable[[], object]] = {}  # by stream, as _key gives it

    @contextlib.contextmanager
    def beginning(self, stream: Any) -> Iterator[None]:
        """Surrounds a call that begins a capture on a CuPy stream or a handle."""
        if not _peers.can_serve("CuPy"):
            yield
            return
        device = getattr(stream, "device_id", -1)
        # Nothing ends the capture of a stream that is destroyed in the midst of it.
        owns = isinstance(stream, cupy.cuda.Stream) and device >= 0
        framework = self._announce(device if device >= 0 else cupy.cuda.runtime.getDevice())
        end = weakref.finalize(stream if owns else self, _quietly, framework.end_capture)
        try:
            yield
        except BaseException:
            end()
            raise
        self.ended(stream)  # an earlier one, which another library ended
        self._ends[_key(stream)] = end
        _quietly(framework.alloc, 0, _handle(stream))  # shows the pool which stream it is

    def _announce(self, device: int) -> Any:
        try:
            self._pool.framework(device).begin_capture()
        except InvalidHandleError:
            self._pool.forget(device)
            self._pool.framework(device).begin_capture()
        return self._pool.framework(device)

    def ended(self, stream: Any) -> None:
        if end := self._ends.pop(_key(stream), None):
            end()


def _handle(stream: Any) -> int:
    return int(getattr(stream, "ptr", stream))


def _key(stream: Any) -> tuple[int, int]:
    handle = _handle(stream)
    return handle, threading.get_ident() if handle == PER_THREAD_STREAM else 0


def _quietly(call: Callable[..., object], *arguments: int) -> None:
    """Leaves a device's errors for CuPy's own calls to report."""
    with contextlib.suppress(Error):
        call(*arguments)


def watch(pool: MemoryPool) -> None:
    captures = _Captures(pool)

    def wrap(owner: object, begin_name: str, end_name: str) -> None:
        begin, end = getattr(owner, begin_name), getattr(owner, end_name)

        @functools.wraps(begin)
        def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> Any:
            with captures.beginning(stream):
                return begin(stream, *args, **kwargs)

        @functools.wraps(end)
        def end_capture(stream: Any) -> Any:
            try:
                return end(stream)
            finally:
                captures.ended(stream)

        setattr(owner, begin_name, begin_capture)
        setattr(owner, end_name, end_capture)

    wrap(cupy.cuda.stream._BaseStream, "begin_capture", "end_capture")
    for module in filter(None, map(sys.modules.get, _RUNTIME_MODULES)):
        wrap(module, "streamBeginCapture", "streamEndCapture")
