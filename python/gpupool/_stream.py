"""Streams and fences."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

from . import _api
from ._errors import Error
from ._guard import Guard


class Stream(_api.StreamBase):
    __doc__ = _api.StreamBase.__doc__

    def guard(self, *uses: _api.Use) -> Guard:
        """Guards several buffers at once, all or none. `Guard.ptrs` has their addresses.

        Each use is `read(buffer)` or `write(buffer)`. One fence releases them all.
        """
        try:
            guard, ptrs = self._guard(uses)
        except AttributeError:
            raise TypeError(
                "each use must be gpupool.read(buffer) or gpupool.write(buffer)"
            ) from None
        guard._parents += (uses,)
        guard._ptrs = tuple(ptrs)
        return guard

    def __cuda_stream__(self) -> tuple[int, int]:
        """Lets PyTorch, CuPy and cuda.core queue work on this stream."""
        return 0, self.handle

    def _describe(self) -> str:
        return f"{self.handle:#x}"


class Fence(_api.FenceBase):
    __doc__ = f"{_api.FenceBase.__doc__}\n\n`await fence` waits without holding up the event loop."

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio  # slow to import, and already there if anything is awaiting

        loop = asyncio.get_running_loop()
        passed: asyncio.Future[None] = loop.create_future()

        def settle(error: Error | None) -> None:
            if passed.cancelled():
                return
            if error:
                passed.set_exception(error)
            else:
                passed.set_result(None)

        def notice(error: Error | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(settle, error)

        self.notify(notice)
        yield from passed

    def _describe(self) -> str:
        return "passed" if self.done else "pending"
