"""Other libraries' arrays, as memory for `Pool.wrap`."""

from __future__ import annotations

from typing import Any, NamedTuple

import gpupool

from . import _dlpack
from ._convert import wrong_type
from ._errors import InvalidArgumentError
from ._exports import LEGACY_STREAM, PER_THREAD_STREAM, device_of
from ._layout import Layout, dtype_of


class Imported(NamedTuple):
    array: _dlpack.Description
    stream: gpupool.Stream | None  # follows the array's last write
    owner: object


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def take(pool: gpupool.Pool, value: Any, stream: gpupool.Stream | None) -> Imported:
    if not is_array(value):
        wanted = "an address with a shape, or an array with __dlpack__ or __cuda_array_interface__"
        raise wrong_type(value, "the memory to wrap", wanted)
    through = _through_dlpack if hasattr(value, "__dlpack__") else _through_interface
    imported = through(pool, value, stream)
    if not imported.array.writable:
        raise InvalidArgumentError("the array is read-only, and a buffer can be written")
    return imported


def _through_dlpack(pool: gpupool.Pool, value: Any, stream: gpupool.Stream | None) -> Imported:
    kind, ordinal = map(int, value.__dlpack_device__())
    device = (kind, ordinal)
    if kind != _dlpack.CUDA_HOST and device != device_of(pool):
        where = {_dlpack.CPU: "in host memory", _dlpack.CUDA: f"on cuda:{ordinal}"}
        raise InvalidArgumentError(
            f"the array is {where.get(kind, f'on DLPack device {device}')}, "
            f"and the pool on {pool.info().device}"
        )
    handle = None
    if kind == _dlpack.CUDA:
        stream = stream or pool.wrap_stream(LEGACY_STREAM)
        handle = stream.handle
    capsule = _dlpack.request(value, handle)
    return Imported(_dlpack.describe(capsule)._replace(device=device), stream, capsule)


def _through_interface(pool: gpupool.Pool, value: Any, stream: gpupool.Stream | None) -> Imported:
    interface, device = value.__cuda_array_interface__, device_of(pool)
    if device[0] != _dlpack.CUDA:
        raise InvalidArgumentError("the array is on a GPU, and the pool on the host")
    if interface.get("mask") is not None:
        raise InvalidArgumentError("the array has a mask")
    layout = Layout(interface["shape"], dtype_of(interface["typestr"]))
    if strides := interface.get("strides"):
        _dlpack.require_row_major(layout, list(strides))

    # The legacy stream follows every thread's own, and is where work goes that names none.
    handle = interface.get("stream")
    producer = pool.wrap_stream(LEGACY_STREAM if handle in (None, PER_THREAD_STREAM) else handle)
    if stream:
        with producer.fence() as written:
            stream.wait(written)
    ptr, read_only = interface["data"]
    array = _dlpack.Description(ptr or 0, layout, device, not read_only)
    return Imported(array, stream or producer, value)
