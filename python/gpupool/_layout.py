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
            # To a string type, shorter bytes are a value. To any other, they are a pattern.
            padded = not isinstance(self.name, str) and self.name.kind == "S"
            return bytes(value).ljust(self.itemsize if padded else 0, b"\0")
        try:
            if self is _NAMED["bfloat16"]:
                return _bfloat16(value)
            if not self.code:
                return _numpy_element(value, _numpy().dtype(self.name))
            if self.code[0] == "2":
                return struct.pack("=" + self.code, value.real, value.imag)
            return struct.pack("=" + self.code, value)
        except (struct.error, AttributeError, OverflowError, ValueError):
            raise InvalidArgumentError(f"{value!r} does not fit in a {self.name}") from None

    @property
    def typestr(self) -> str:
        """The name in NumPy's array interface."""
        if not isinstance(self.name, str):
            return str(self.name.str)
        kinds = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}
        return f"<{kinds.get(self.name.rstrip('0123456789'), 'V')}{self.itemsize}"

    @property
    def raw(self) -> bool:
        """Whether the elements are mere bytes, which any data may be copied to and from."""
        if isinstance(self.name, str):
            return self.code in ("B", "")
        return self.name.kind == "V" and not self.name.names

    def accepts(self, view: memoryview) -> bool:
        """Reports whether copying to or from view keeps values, or is a copy of mere bytes."""
        if view.format == self.code or self.raw:
            return True
        code = view.format.lstrip("@=<>!" if view.itemsize == 1 else "@=<")
        if code in ("B", "c"):
            return True
        if view.itemsize != self.itemsize:
            return False
        if self.code:
            return _family(code) == _family(self.code) or (code, self.name) == ("h", "bfloat16")
        if view.format == _format_of(self.name):
            return True
        try:
            return bool(_numpy().asarray(view).dtype == self.name)  # it has several spellings
        except (ValueError, RuntimeError):  # NumPy cannot read the format
            return False


def _bfloat16(value: float) -> bytes:
    """Keeps the upper half of a float32, rounding to even."""
    (bits,) = struct.unpack("=I", struct.pack("=f", value))
    if math.isnan(value):  # rounding could carry into the sign
        return struct.pack("=H", bits >> 16 | 0x40)
    return struct.pack("=H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _numpy_element(value: Any, dtype: Any) -> bytes:
    """Packs value, refusing what NumPy would cut to fit."""
    if dtype.name in _NAMED:  # in the other byte order
        return bytes(_numpy().frombuffer(_NAMED[dtype.name].pack(value), dtype).byteswap().data)
    element = _numpy().array(value, dtype)
    if element.shape or (dtype.kind in "SU" and len(str(value)) > len(element.item())):
        raise ValueError
    return bytes(element.tobytes())


def _family(code: str) -> str:
    """Codes of one family and one size are one type."""
    if code.lower() in ("b", "h", "i", "l", "q", "n"):
        return "signed" if code.islower() else "unsigned"
    return code.replace("Z", "2")


def _format_of(dtype: Any) -> str | None:
    """Returns the buffer protocol's name for a NumPy dtype, if it has one."""
    try:
        return memoryview(_numpy().empty(0, dtype)).format
    except ValueError:
        return None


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
_BFLOAT16_AND_ITS_BITS = [{"bfloat16", "int16"}, {"bfloat16", "uint16"}]


def _numpy() -> Any:
    return importlib.import_module("numpy")


def dtype_of(dtype: object) -> DType:
    if dtype is None:  # which NumPy takes for float64
        return _NAMED["uint8"]
    if isinstance(dtype, str) and dtype in _NAMED:
        return _NAMED[dtype]
    try:
        known = _numpy().dtype(dtype)
    except (ImportError, TypeError):
        raise InvalidArgumentError(
            f"dtype is {dtype!r}: it must be a NumPy dtype, or one of {', '.join(_NAMED)}"
        ) from None
    if known.hasobject or known.shape or not known.itemsize:
        raise InvalidArgumentError(f"dtype {known} is not plain data of a fixed size")
    if known.isnative and known.name in _NAMED:
        return _NAMED[known.name]
    if _format_of(known) is None:
        raise InvalidArgumentError(
            f"the buffer protocol cannot carry dtype {known}: view the data as integers"
        )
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
        if view.format != "B" and not self.dtype.accepts(view):
            raise InvalidArgumentError(
                f"{name} has elements of format {view.format!r}, "
                f"but the buffer holds {self.dtype.name}"
            )
        if whole and view.nbytes != self.nbytes:
            raise InvalidArgumentError(
                f"{name} has {view.nbytes} bytes, not {self.nbytes}, for {self}: "
                "pass offset to copy a part"
            )

    def check_source(self, source: object) -> None:
        """Raises unless a copy from source keeps values, or is one of mere bytes."""
        # The library refuses what is no buffer.
        ours, theirs = self.dtype, getattr(source, "_layout", self).dtype
        if ours is theirs or ours.raw or theirs.raw:
            return
        if ours.code and theirs.code and {ours.name, theirs.name} in _BFLOAT16_AND_ITS_BITS:
            return
        if ours.code != theirs.code or ours.name != theirs.name:
            raise InvalidArgumentError(
                f"source holds {theirs.name}, but the buffer holds {ours.name}"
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
