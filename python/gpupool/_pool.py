"""The pool."""

from typing import Any, Protocol, SupportsIndex

from . import _api, _dlpack, _imports
from ._buffer import Buffer, Partitioned, Ranges, to_ranges
from ._convert import Bytes
from ._errors import InvalidArgumentError
from ._exports import Place
from ._layout import Shape, layout_of
from ._region import Scope
from ._stream import Stream


class CudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class Pool(_api.PoolBase):
    __doc__ = _api.PoolBase.__doc__

    def alloc(
        self,
        shape: Shape,
        dtype: object = "uint8",
        stream: Stream | None = None,
        *,
        memory: _api.Memory | str = "device",
        label: str = "",
    ) -> Buffer:
        """Returns a buffer of a count or a shape of elements, with unspecified contents.

        dtype is a name such as "float32", or a NumPy dtype. Naming the stream that will use the
        buffer first lets it reuse what that stream has just freed. memory is "device" or "pinned".
        """
        layout = layout_of(shape, dtype)
        buffer = self._alloc(layout.count, layout.itemsize, stream, memory, label)
        buffer._layout = layout
        return buffer

    def alloc_partitioned(
        self,
        shape: Shape,
        ranges: Ranges,
        dtype: object = "uint8",
        stream: Stream | None = None,
        *,
        memory: _api.Memory | str = "device",
        label: str = "",
    ) -> Partitioned:
        """Allocates as `alloc` does, and splits over sorted, disjoint element ranges."""
        layout = layout_of(shape, dtype)
        whole = self._alloc_partitioned(
            layout.count, layout.itemsize, to_ranges(ranges), stream, memory, label
        )
        whole._layout, whole._place = layout, Place(self, memory == "pinned")
        return whole

    def wrap(
        self,
        source: object,
        shape: Shape | None = None,
        dtype: object = None,
        stream: Stream | None = None,
        *,
        owner: object = None,
        memory: _api.Memory | str | None = None,
        label: str = "",
    ) -> Buffer:
        """Puts memory that another library owns under guards.

        source is a C-contiguous array with `__dlpack__` or `__cuda_array_interface__`, or else an
        address with a shape, a dtype and a memory as for `alloc`. Work already queued on stream, or
        by the array's library, counts as the last write. The array and owner are kept alive until
        the buffer has ended and all work on it has finished.
        """
        ptr: Any
        if shape is None:
            if dtype is not None or memory is not None:
                raise TypeError("an address needs a shape, and an array has its dtype and memory")
            array, stream, holder = _imports.take(self, source, stream)
            ptr, layout, owner = array.ptr, array.layout, (owner, holder)
            memory = "pinned" if array.device[0] == _dlpack.CUDA_HOST else "device"
        elif _imports.is_array(source):
            raise TypeError("an array has its own shape: pass the stream by name")
        else:
            ptr, layout = source, layout_of(shape, dtype)
        keep = None if owner is None else lambda _error: owner
        buffer = self._wrap(ptr, layout.count, layout.itemsize, stream, memory, label, keep)
        return buffer._typed(layout)

    def wrap_stream(self, stream: SupportsIndex | CudaStream, lasting: bool = False) -> Stream:
        """Adopts a foreign stream: a CUDA handle, or any object with `__cuda_stream__`.

        lasting promises that the stream outlives its use here, which makes frees on it cheaper.
        """
        handle = stream
        if protocol := getattr(stream, "__cuda_stream__", None):
            version, handle = protocol() if callable(protocol) else protocol
            if version != 0:
                raise InvalidArgumentError(f"__cuda_stream__ has version {version}, not 0")
        wrapped = self._wrap_stream(handle, lasting)  # type: ignore[arg-type]
        wrapped._parents += (stream,)
        return wrapped

    def scope(self, stream: Stream, label: str = "") -> Scope:
        """Opens a scope on the stream. label names its temporaries, as `Scope.set_label` does."""
        return self._scope(stream)._labelled(label)

    def load_module(self, image: str | Bytes) -> _api.Module:
        """Loads PTX, as text or bytes, or a cubin. An error carries the compiler's log."""
        return self._load_module(image.encode() if isinstance(image, str) else image)

    def _describe(self) -> str:
        stats = self.stats()
        return (
            f"{self.info().device}: {stats.live_bytes} bytes live, {stats.reserved_bytes} reserved"
        )
