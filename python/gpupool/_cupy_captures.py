"""Tells the pool of CuPy's graph captures. CuPy has no hook for that, so its calls are wrapped."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import cupy

import gpupool

from . import _peers
from ._cupy_pool import MemoryPool

# The second is what `import cupy.cuda.runtime` makes: a copy of the first one's public names.
_RUNTIME_MODULES = "cupy_backends.cuda.api.runtime", "cupy.cuda.runtime"


def watch(pool: MemoryPool) -> None:
    _wrap(pool, cupy.cuda.stream._BaseStream, "begin_capture", "end_capture")
    for module in filter(None, map(sys.modules.get, _RUNTIME_MODULES)):
        _wrap(pool, module, "streamBeginCapture", "streamEndCapture")


def _wrap(pool: MemoryPool, owner: object, begin_name: str, end_name: str) -> None:
    """Both calls take a CuPy stream, or a handle, first."""
    begin, end = getattr(owner, begin_name), getattr(owner, end_name)

    def framework_of(stream: Any) -> gpupool.Framework:
        device = getattr(stream, "device_id", -1)
        return pool.framework(device if device >= 0 else cupy.cuda.runtime.getDevice())

    def show(stream: Any) -> None:
        """Lets the pool see what the stream is doing. CuPy's own calls report any error."""
        with contextlib.suppress(gpupool.Error):
            framework_of(stream).alloc(0, getattr(stream, "ptr", stream))

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> None:
        if not _peers.can_serve("CuPy"):
            begin(stream, *args, **kwargs)
            return
        # Once the pool has seen the capture, it finds out by itself when that ends.
        framework = framework_of(stream)
        framework.begin_capture()
        try:
            begin(stream, *args, **kwargs)
            show(stream)
        finally:
            framework.end_capture()

    @functools.wraps(end)
    def end_capture(stream: Any) -> Any:
        try:
            return end(stream)
        finally:
            if _peers.can_serve("CuPy"):
                show(stream)  # or the graph would keep the next arrays that are dropped

    setattr(owner, begin_name, begin_capture)
    setattr(owner, end_name, end_capture)
