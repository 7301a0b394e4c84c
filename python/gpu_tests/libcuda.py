"""The few driver calls that tests make behind a framework's back. Each needs a current context."""

import ctypes
import functools
import time
from typing import NamedTuple

_NON_BLOCKING, _DISABLE_TIMING = 1, 2
_ERROR_UNSUPPORTED_IN_CAPTURE = 900


class ForeignStream(NamedTuple):
    """A handle, as another library would offer it."""

    handle: int

    def __cuda_stream__(self):
        return 0, self.handle


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def new_stream():
    handle = ctypes.c_void_p()
    call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    return handle.value


def destroy_stream(handle):
    call("cuStreamDestroy_v2", ctypes.c_void_p(handle))


def new_event():
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), _DISABLE_TIMING)
    return event


def synchronize():
    call("cuCtxSynchronize")


def let_run(handle):
    """Gives a stream time to finish. It does not insist: the stream may rightly be waiting."""
    deadline = time.monotonic() + 0.3
    while _library().cuStreamQuery(ctypes.c_void_p(handle)) and time.monotonic() < deadline:
        time.sleep(0.001)


def invalidate_capture(handle):
    """Waits for a capturing stream, which no capture survives."""
    status = _library().cuStreamSynchronize(ctypes.c_void_p(handle))
    assert status == _ERROR_UNSUPPORTED_IN_CAPTURE, f"the wait returned {status}"
