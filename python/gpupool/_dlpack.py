"""DLPack's structures and capsules, in both directions. The deleters are in capi/dlpack.c."""

import ctypes as ct
import math
from typing import Any, NamedTuple

from . import _api, _calls
from ._errors import InvalidArgumentError
from ._layout import Layout, dtype_of

CPU, CUDA, CUDA_HOST = 1, 2, 3
Device = tuple[int, int]

_VERSION = (1, 0)
_READ_ONLY = 1
# A capsule borrows its name, and may outlive this module.
_LEGACY_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
for _name in _LEGACY_NAME, _VERSIONED_NAME:
    ct.pythonapi["Py_IncRef"](ct.py_object(_name))

_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


class _Tensor(ct.Structure):
    _fields_ = (
        ("data", ct.c_size_t),
        ("device", ct.c_int32 * 2),
        ("ndim", ct.c_int32),
        ("code", ct.c_uint8),
        ("bits", ct.c_uint8),
        ("lanes", ct.c_uint16),
        ("shape", ct.POINTER(ct.c_int64)),
        ("strides", ct.POINTER(ct.c_int64)),
        ("byte_offset", ct.c_uint64),
    )


class _Legacy(ct.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ct.c_void_p), ("deleter", ct.c_void_p))


class _Versioned(ct.Structure):
    _fields_ = (
        ("version", ct.c_uint32 * 2),
        ("context", ct.c_void_p),
        ("deleter", ct.c_void_p),
        ("flags", ct.c_uint64),
        ("tensor", _Tensor),
    )


def _python_function(name: str, *signature: Any) -> Any:
    return ct.PYFUNCTYPE(*signature)((name, ct.pythonapi))


_new_capsule = _python_function(
    "PyCapsule_New", ct.py_object, ct.c_void_p, ct.c_char_p, ct.c_void_p
)
_capsule_name = _python_function("PyCapsule_GetName", ct.c_char_p, ct.py_object)
_capsule_pointer = _python_function("PyCapsule_GetPointer", ct.c_void_p, ct.py_object, ct.c_char_p)


class Description(NamedTuple):
    """Where an array lies and what it holds."""

    ptr: int
    layout: Layout
    device: Device
    writable: bool


def type_code(layout: Layout) -> int:
    family = str(layout.dtype.name).rstrip("0123456789")
    if not isinstance(layout.dtype.name, str) or family not in _TYPE_CODES:
        raise BufferError(f"DLPack has no type for elements of {layout.dtype.name}")
    return _TYPE_CODES[family]


def pack(array: Description, export: _api.Export, versioned: bool) -> object:
    """Returns a capsule, which takes over the export."""
    library, layout = _calls._library, array.layout
    struct = _Versioned if versioned else _Legacy
    ndim = len(layout.shape)
    dimensions = ct.c_int64 * ndim
    new = library.function("gpupool_dlpack_new")
    new.restype = ct.c_void_p
    size = ct.sizeof(struct) + 2 * ct.sizeof(dimensions)
    if not (address := new(ct.c_uint64(export._handle), ct.c_size_t(size))):
        raise MemoryError

    managed = struct.from_address(address)
    managed.deleter = ct.cast(library.function("gpupool_dlpack_delete"), ct.c_void_p)
    if versioned:
        managed.version = _VERSION
        managed.flags = 0 if array.writable else _READ_ONLY
    shape = dimensions.from_address(address + ct.sizeof(struct))
    strides = dimensions.from_address(ct.addressof(shape) + ct.sizeof(shape))
    shape[:], strides[:] = [*layout.shape], [*_row_major(layout.shape)]
    bits = 8 * layout.dtype.itemsize
    managed.tensor = _Tensor(
        array.ptr, array.device, ndim, type_code(layout), bits, 1, shape, strides
    )
    name = _VERSIONED_NAME if versioned else _LEGACY_NAME
    capsule = _new_capsule(address, name, library.function("gpupool_dlpack_drop_capsule"))
    export._owned = False  # only now, so that an exception above ends it
    return capsule


def request(producer: Any, stream: int | None) -> object:
    """Asks another library for a capsule. Its memory stays for as long as the capsule does."""
    try:
        return producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:
        return producer.__dlpack__(stream=stream)


def describe(capsule: object) -> Description:
    name = _capsule_name(capsule)
    versioned = name == _VERSIONED_NAME
    managed = (_Versioned if versioned else _Legacy).from_address(_capsule_pointer(capsule, name))
    if versioned and managed.version[0] != _VERSION[0]:
        raise InvalidArgumentError(f"the array speaks DLPack {managed.version[0]}, not 1")
    tensor = managed.tensor
    family = next((name for name, code in _TYPE_CODES.items() if code == tensor.code), None)
    if family is None or tensor.lanes != 1:
        raise InvalidArgumentError(
            f"gpupool has no dtype for DLPack's type {tensor.code} in {tensor.lanes} lanes: "
            "wrap a view of the array as uint8"
        )
    dtype = dtype_of(family if family == "bool" else f"{family}{tensor.bits}")
    layout = Layout(tensor.shape[: tensor.ndim], dtype)
    if tensor.strides:
        require_row_major(layout, [n * dtype.itemsize for n in tensor.strides[: tensor.ndim]])
    writable = not (versioned and managed.flags & _READ_ONLY)
    return Description(tensor.data + tensor.byte_offset, layout, tuple(tensor.device), writable)


def require_row_major(layout: Layout, byte_strides: list[int]) -> None:
    steps = zip(layout.shape, byte_strides, _row_major(layout.shape), strict=True)
    if layout.count and any(
        n > 1 and got != want * layout.dtype.itemsize for n, got, want in steps
    ):
        raise InvalidArgumentError("the array is not C-contiguous")


def _row_major(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
