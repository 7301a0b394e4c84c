"""Buffers with a dtype and a shape."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar, overload

import gpupool

from . import _api, _dlpack, _exports
from ._convert import Bytes, to_int64
from ._errors import InvalidArgumentError
from ._layout import Layout, opaque

_Out = TypeVar("_Out", bound=Bytes)
Ranges = Iterable[_api.Range | range]


def to_ranges(ranges: Ranges) -> list[_api.Range]:
    def convert(part: _api.Range | range) -> _api.Range:
        if isinstance(part, _api.Range):
            return part
        if not isinstance(part, range) or part.step != 1:
            raise TypeError(f"a part must be a range(start, stop) or a gpupool.Range, not {part!r}")
        return _api.Range(part.start, part.stop - part.start)

    return [convert(part) for part in ranges]


class Buffer(_api.BufferBase):
    __doc__ = _api.BufferBase.__doc__

    _lent: gpupool.CudaArray | None = None

    def _typed(self, layout: Layout) -> Buffer:
        self._layout = layout
        return self

    def _find_layout(self) -> Layout:
        info = self.info()
        return Layout(info.count, opaque(info.element_bytes))

    @functools.cached_property
    def _place(self) -> _exports.Place:
        info = self.info()
        assert info.pool
        return _exports.Place(info.pool, info.memory == "pinned")

    @property
    def dtype(self) -> Any:
        """The name of the element type, such as "float32", or a NumPy dtype for a rarer one."""
        return self._layout.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The dimensions, in row-major order."""
        return self._layout.shape

    @property
    def count(self) -> int:
        """The number of elements."""
        return self._layout.count

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self._layout.nbytes

    @overload
    def download(self, *, offset: int | None = None, count: int | None = None) -> memoryview: ...

    @overload
    def download(self, out: _Out, *, offset: int | None = None) -> _Out: ...

    def download(
        self, out: Any = None, *, offset: int | None = None, count: int | None = None
    ) -> Any:
        """Waits for the last write, and returns a copy of the contents.

        The copy is a memoryview with the buffer's dtype and shape: see `tolist` and
        `numpy.asarray`. offset and count pick a flat range of elements instead. Given out, the call
        fills and returns that, which must hold the whole buffer unless offset is given too.
        """
        layout = self._layout
        if count is not None or (out is None and offset is not None):
            layout = Layout(self._count_from(offset or 0, count), layout.dtype)
        if out is None:
            out = layout.new_memory()
        else:
            layout.check(out, "out", offset is None or count is not None)
        self._download(out, offset or 0)
        return out

    def fill(self, value: Any, stream: gpupool.Stream) -> None:
        """Sets every element, in stream order, to value: a number, or the bytes of one."""
        self._fill(self._layout.dtype.pack(value), stream)

    def fill_range(self, value: Any, stream: gpupool.Stream, offset: int, count: int) -> None:
        """`fill` of count elements from offset on."""
        self._fill_range(self._layout.dtype.pack(value), stream, offset, count)

    def partition(self, ranges: Ranges) -> list[Buffer]:
        """Ends the buffer, and returns flat parts of it over sorted, disjoint element ranges.

        The parts are guarded apart, and the memory is freed after the last of them.
        """
        dtype, spans = self._layout.dtype, to_ranges(ranges)
        parts = zip(self._partition(spans), spans, strict=True)
        return [part._typed(Layout(span.count, dtype)) for part, span in parts]

    def into_read(self, stream: gpupool.Stream) -> gpupool.Guard:
        _ = self._layout, self._place  # an export needs these, and could not ask afterwards
        return super().into_read(stream)

    def into_read_blocking(self) -> gpupool.Guard:
        _ = self._layout, self._place
        return super().into_read_blocking()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: _dlpack.Device | None = None,
        copy: bool | None = None,
    ) -> object:
        """Lends the memory to `from_dlpack`, under a write guard that the array holds.

        The guard is on the consumer's stream. For memory that the host reads, the call waits.
        """
        device = self.__dlpack_device__()
        _exports.check_request(self._layout, device, stream, dl_device, copy)
        if device[0] == _dlpack.CPU or stream in (_exports.NO_STREAM, _exports.PER_THREAD_STREAM):
            guard = self.write_blocking()
        else:
            guard = self.write(self._place.pool.wrap_stream(stream or _exports.LEGACY_STREAM))
        with guard:
            return _exports.capsule(guard, stream, max_version)

    def __dlpack_device__(self) -> _dlpack.Device:
        return self._place.device(blocking=True)

    def cuda_array(self) -> gpupool.CudaArray:
        """Lends the memory through `__cuda_array_interface__`, until the result is dropped.

        That is a write, and the call waits, since the consumer's stream is not known.
        """
        self._place.require_cuda()
        with self.write_blocking() as guard:
            return guard.cuda_array()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """That of a `cuda_array` which lasts as long as this object, closed or not."""
        self.info()  # raises if the buffer has ended
        self._lent = self._lent or self.cuda_array()
        return self._lent.__cuda_array_interface__

    def _count_from(self, offset: int, count: int | None) -> int:
        left = self._layout.count - to_int64(offset, "offset").value
        if count is not None and to_int64(count, "count").value < 0:
            raise InvalidArgumentError(f"count is {count}, which is negative")
        if offset < 0 or left < (count or 0):
            raise InvalidArgumentError(
                f"offset {offset} and count {count} reach outside a buffer of {self._layout}"
            )
        return left if count is None else count

    def _describe(self) -> str:
        return f"{self._layout} in {self.info().memory} memory"


class Partitioned(_api.PartitionedBase):
    __doc__ = f"{_api.PartitionedBase.__doc__}\n\nIt is a sequence of its parts."

    _place: _exports.Place

    def part(self, index: int) -> Buffer:
        part = super().part(index)
        return part._typed(Layout(part.info().count, self._layout.dtype))

    def __len__(self) -> int:
        return self.count

    @overload
    def __getitem__(self, index: SupportsIndex) -> Buffer: ...

    @overload
    def __getitem__(self, index: slice) -> list[Buffer]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Buffer | list[Buffer]:
        indices = range(self.count)
        if isinstance(index, slice):
            return [self.part(i) for i in indices[index]]
        try:
            return self.part(indices[index])
        except IndexError:
            raise IndexError(f"there is no part {index} among {len(indices)}") from None

    def _describe(self) -> str:
        return f"{self._layout} in {self.count} parts"
