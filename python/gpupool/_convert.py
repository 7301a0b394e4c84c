"""Conversions for the generated code. ctypes would truncate a bad value, so these check first."""

import contextlib
import ctypes as ct
import enum
import itertools
import math
import operator
import os
import re
from collections.abc import Callable as Callable
from collections.abc import Iterator
from collections.abc import Sequence as Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from ._errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Buffer as Bytes
else:
    Bytes = Any

__all__ = ["Bytes"]

Fields = tuple[Any, ...]
Function = Callable[..., object]
Path = str | os.PathLike[str]
_Member = TypeVar("_Member", bound=enum.StrEnum)


class HasHandle(Protocol):
    _handle: int


def wrong_type(value: object, name: str, wanted: str) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def _in_range(value: Any, name: str, kind: str, low: int, end: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(value, name, "an integer") from None
    if not low <= number < end:
        raise InvalidArgumentError(f"{name} is {number}, which is out of range for {kind}")
    return number


def to_uint8(value: int, name: str) -> ct.c_uint8:
    return ct.c_uint8(_in_range(value, name, "uint8", 0, 2**8))


def to_int32(value: int, name: str) -> ct.c_int32:
    return ct.c_int32(_in_range(value, name, "int32", -(2**31), 2**31))


def to_uint32(value: int, name: str) -> ct.c_uint32:
    return ct.c_uint32(_in_range(value, name, "uint32", 0, 2**32))


def to_int64(value: int, name: str) -> ct.c_int64:
    return ct.c_int64(_in_range(value, name, "int64", -(2**63), 2**63))


def to_uint64(value: int, name: str) -> ct.c_uint64:
    return ct.c_uint64(_in_range(value, name, "uint64", 0, 2**64))


def to_length(value: int, name: str) -> int:
    return _in_range(value, name, "a length", 0, 2**31)


def to_bool(value: bool, _name: str) -> ct.c_bool:
    return ct.c_bool(value)


def to_double(value: float, name: str) -> ct.c_double:
    try:
        return ct.c_double(value)
    except (TypeError, OverflowError):
        raise wrong_type(value, name, "a float") from None


def to_handle(value: HasHandle | None, name: str) -> ct.c_uint64:
    try:
        return ct.c_uint64(0 if value is None else value._handle)
    except AttributeError:
        raise wrong_type(value, name, "a gpupool object") from None


def to_string(value: str, name: str) -> bytes:
    if not isinstance(value, str):
        raise wrong_type(value, name, "a str")
    if "\0" in value:
        raise InvalidArgumentError(f"{name} contains a NUL character")
    return value.encode()


def to_array(items: Sequence[Any], name: str, element: Any, convert: Function) -> Any:
    converted = [convert(item, name) for item in items]
    return (element * len(converted))(*converted)


class _PyBuffer(ct.Structure):
    _fields_ = (("buf", ct.c_void_p), ("rest", ct.c_void_p * 9))


# Indexing makes private copies, which argtypes set by other packages do not affect.
_get_buffer = ct.pythonapi["PyObject_GetBuffer"]
_release_buffer = ct.pythonapi["PyBuffer_Release"]


def view_of(value: Bytes, name: str) -> memoryview:
    try:
        return memoryview(value)
    except TypeError:
        raise wrong_type(value, name, "a bytes-like object") from None


def refuse_objects(value: Bytes, name: str) -> None:
    """Python objects are counted pointers: a copy of them dangles, and one over them crashes."""
    if "O" in re.sub(":[^:]*:", "", memoryview(value).format):  # without the names of fields
        raise InvalidArgumentError(f"{name} holds Python objects, not plain data")


@contextlib.contextmanager
def borrow(value: Bytes, name: str, writable: bool) -> Iterator[tuple[ct.c_void_p, ct.c_size_t]]:
    """Gives the address and length of value's memory, which stays put for the block."""
    with view_of(value, name) as view:
        if "O" in view.format:
            refuse_objects(view, name)
        if not view.c_contiguous:
            raise InvalidArgumentError(f"{name} is not C-contiguous")
        if writable and view.readonly:
            raise InvalidArgumentError(f"{name} is read-only")
        # ctypes itself gives the address of writable memory only.
        exported = _PyBuffer()
        try:
            _get_buffer(ct.py_object(view), ct.byref(exported), 0)
            yield ct.c_void_p(exported.buf), ct.c_size_t(view.nbytes)
        finally:
            _release_buffer(ct.byref(exported))


callbacks: dict[int, Function] = {}
"""The functions that the library may still call, by the token that is their user data."""

_tokens = itertools.count(1)
_DROP_CALLBACK = ct.CFUNCTYPE(None, ct.c_size_t)(callbacks.__delitem__)


def to_callback(function: Function | None, name: str, trampoline: object) -> tuple[object, ...]:
    if function is None:
        return None, None, None
    if not callable(function):
        raise wrong_type(function, name, "callable")
    token = next(_tokens)
    callbacks[token] = function
    return trampoline, ct.c_size_t(token), _DROP_CALLBACK


def path(value: Path) -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(value, "path", "a str or an os.PathLike")
    return os.fsdecode(value)


def nanoseconds(timeout: float | None) -> int:
    """Converts seconds. A deadline that has passed means no wait, where C would wait forever."""
    if timeout is None or timeout >= 2**63 / 1e9:
        return -1
    if math.isnan(timeout):
        raise InvalidArgumentError("the timeout is not a number")
    return round(max(timeout, 0) * 1e9)


def seconds(duration_ns: int) -> float | None:
    return None if duration_ns < 0 else duration_ns / 1e9


class Numbering(Generic[_Member]):
    """Ties the members of an enum, which are strings, to their numbers in C."""

    def __init__(self, numbers: dict[_Member, int]) -> None:
        self._numbers = {member.value: number for member, number in numbers.items()}
        self._members = {number: member for member, number in numbers.items()}

    def number(self, member: str, name: str) -> int:
        if not isinstance(member, str) or member not in self._numbers:
            choices = ", ".join(map(repr, self._numbers))
            raise InvalidArgumentError(f"{name} is {member!r}: it must be one of {choices}")
        return self._numbers[member]

    def member(self, number: int) -> _Member:
        return self._members[number]
