"""Element types and shapes. The library knows only a count and an element size."""

import functools
import importlib
import math
import mmap
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

from ._convert import Bytes, wrong_type
from ._errors import InvalidArgumentError

Shape = SupportsIndex | Sequence[SupportsIndex]


class DType(NamedTuple):
    name: Any  # a str, or a NumPy dtype for a type that has no name in _NAMED
    itemsize: int
    code: str  # in the struct module, if it has one

    def pack(self, value: Any) -> bytes:
        """Returns the bytes of one element."""
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        try:
            if self is _NAMED["bfloat16"]:
                return _bfloat16(value)
            if not self.code:
                return bytes(_numpy().array(value, self.name).tobytes())
            if self.code[0] == "2":
                return struct.pack("=" + self.code, value.real, value.imag)
            return struct.pack("=" + self.code, value)
        except (struct.error, OverflowError):
            raise InvalidArgumentError(f"{value!r} does not fit in a {self.name}") from None

    @property
    def typestr(self) -> str:
        """The name in NumPy's array interface."""
        if not isinstance(self.name, str):
            return str(self.name.str)
        kinds = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}
        return f"<{kinds.get(self.name.rstrip('0123456789'), 'V')}{self.itemsize}"

    def accepts(self, view: memoryview) -> bool:
        """Reports whether copying to or from view, whose elements are not bytes, keeps values."""
        if view.format == self.code or self.itemsize == 1:
            return True
        if view.itemsize != self.itemsize:
            return False
        return not self.code or _family(view.format.lstrip("@=<")) == _family(self.code)


def _bfloat16(value: float) -> bytes:
    """Keeps the upper half of a float32, rounding to even."""
    (bits,) = struct.unpack("=I", struct.pack("=f", value))
    return struct.pack("=H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _family(code: str) -> str:
    return "integer" if code.lower() in ("h", "i", "l", "q", "n") else code.replace("Z", "2")


_CODES = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "float16": "e",
    "bfloat16": "H",  # the host sees its bits
    "float32": "f",
    "float64": "d",
    "complex64": "2f",
    "complex128": "2d",
}
_NAMED = {name: DType(name, struct.calcsize(code), code) for name, code in _CODES.items()}


def _numpy() -> Any:
    return importlib.import_module("numpy")


def dtype_of(dtype: object) -> DType:
    if isinstance(dtype, str) and dtype in _NAMED:
        return _NAMED[dtype]
    try:
        known = _numpy().dtype(dtype)
    except (ImportError, TypeError):
        raise InvalidArgumentError(
            f"dtype is {dtype!r}: it must be a NumPy dtype, or one of {', '.join(_NAMED)}"
        ) from None
    if known.hasobject or known.kind in "mM" or known.shape or not known.itemsize:
        raise InvalidArgumentError(f"dtype {known} is not plain data of a fixed size")
    if known.isnative and known.name in _NAMED:
        return _NAMED[known.name]
    return DType(known, known.itemsize, "")


def opaque(itemsize: int) -> DType:
    """The type of elements of which only the size is known."""
    return _NAMED["uint8"] if itemsize == 1 else DType(f"V{itemsize}", itemsize, "")


class Layout:
    """A shape of elements. Buffers share layouts, so none may change."""

    __slots__ = ("code", "count", "dtype", "itemsize", "nbytes", "shape")

    def __init__(self, shape: Any, dtype: DType) -> None:
        if type(shape) is int and shape >= 0:
            self.shape: tuple[int, ...] = (shape,)
            self.count = shape
        else:
            self.shape = _dimensions(shape)
            self.count = math.prod(self.shape)
        self.dtype = dtype
        self.code, self.itemsize = dtype.code, dtype.itemsize  # at hand for the hot paths
        self.nbytes = self.count * dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    def check(self, memory: Bytes, name: str, whole: bool) -> None:
        """Raises unless memory holds bytes or such elements, and all of them if whole."""
        try:
            view = memoryview(memory)
        except TypeError:
            raise wrong_type(memory, name, "a bytes-like object") from None
        if view.itemsize != 1 and not self.dtype.accepts(view):
            raise InvalidArgumentError(
                f"{name} has elements of format {view.format!r}, "
                f"but the buffer holds {self.dtype.name}"
            )
        if whole and view.nbytes != self.nbytes:
            raise InvalidArgumentError(
                f"{name} has {view.nbytes} bytes, not {self.nbytes}, for {self}: "
                "pass offset to copy a part"
            )

    def view(self, memory: Any) -> memoryview:
        """Views memory with this type and shape, or as bytes if that needs a missing NumPy."""
        raw = memoryview(memory).cast("B") if self.nbytes else memoryview(bytearray())
        if self.count and self.dtype.code not in ("", "e", "2f", "2d"):
            code: Any = self.dtype.code
            return raw.cast(code, self.shape)
        if self.dtype is _NAMED["bfloat16"]:
            return raw
        try:
            return memoryview(_numpy().frombuffer(raw, self.dtype.name).reshape(self.shape))
        except ImportError:
            return raw

    def new_memory(self) -> memoryview:
        # Large memory is left untouched, so that the threads that fill it share the page faults.
        if self.nbytes >= 1 << 20:
            return self.view(mmap.mmap(-1, self.nbytes, flags=mmap.MAP_PRIVATE))
        return self.view(bytearray(self.nbytes))


def layout_of(shape: Any, dtype: Any) -> Layout:
    """Returns a layout, which is a shared one if it was asked for lately."""
    # Only true integers make a key: 2.0 equals 2, and a tensor may change.
    if type(shape) is int or (type(shape) is tuple and _JUST_INT.issuperset(map(type, shape))):
        try:
            return _recent_layout(shape, dtype)
        except TypeError:  # a list of fields has no hash
            pass
    return Layout(shape, dtype_of(dtype))


_JUST_INT = frozenset([int])


@functools.lru_cache(maxsize=1024)
def _recent_layout(shape: Shape, dtype: object) -> Layout:
    return Layout(shape, dtype_of(dtype))


def _dimensions(shape: Any) -> tuple[int, ...]:
    try:
        dimensions = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise wrong_type(shape, "shape", "an integer or a sequence of integers") from None
    if min(dimensions, default=0) < 0:
        raise InvalidArgumentError(f"shape {shape} is negative")
    return dimensions
