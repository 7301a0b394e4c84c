"""Finds and loads libgpupool.so.

That waits for the first call: a child forked after loading cannot use the library, but one forked
before can.
"""

import atexit
import ctypes as ct
import functools
import gc
import importlib
import os
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _methods
from ._errors import OUT_OF_MEMORY, Error, from_status

_REMEDY = (
    "Reinstall the gpupool package, or run `make lib` in its source tree and set "
    "GPUPOOL_LIBRARY to build/libgpupool.so."
)


class LibraryError(Error, OSError):
    """libgpupool.so is missing, or does not match this package."""


def _path() -> str:
    return os.environ.get("GPUPOOL_LIBRARY") or str(Path(__file__).with_name("libgpupool.so"))


def find() -> str:
    """Returns the library's path without loading it, for those that will load it later."""
    path = _path()
    if os.sep not in path:  # the dynamic loader searches for it
        return path
    if not os.path.isfile(path):
        raise LibraryError(f"Cannot find the gpupool library at {path}. {_REMEDY}")
    return os.path.abspath(path)


def _native_module(fingerprint: str) -> ModuleType | None:
    try:
        native = importlib.import_module("gpupool._native")
    except ImportError:
        return None
    return native if fingerprint == native.FINGERPRINT else None


class Library:
    """The C library. Its arguments must be ctypes values, which carry their own types."""

    def __init__(self, abi_version: int, fingerprint: str, calls: dict[str, Any]) -> None:
        self._abi_version = abi_version
        self._binding = os.environ.get("GPUPOOL_BINDING", "")
        # Chosen now, as the classes derive from its type. It does not link to the library.
        self._compiled = _native_module(fingerprint)
        self.native = None if self._binding == "ctypes" else self._compiled
        self._calls = calls
        self._lock = threading.RLock()
        self._dll: ct.CDLL | None = None
        self.function = functools.cache(self._function)

    def compiled(self) -> ModuleType:
        """Returns the native module, even if the binding does not use it."""
        if not self._compiled:
            raise LibraryError(
                "gpupool's native module is missing or stale: run python/native/build.sh."
            )
        return self._compiled

    def call(self, symbol: str, *args: object) -> None:
        if status := self.function(symbol)(*args):
            raise self.error(status)

    def call_or_collect(self, symbol: str, *args: object) -> None:
        """Tries once more on running out of memory, in case garbage was holding it."""
        status = self.function(symbol)(*args)
        if status == OUT_OF_MEMORY and not self._last_error_is_hopeless():
            gc.collect()
            self.call(symbol, *args)
        elif status:
            raise self.error(status)

    def _last_error_is_hopeless(self) -> bool:
        try:
            ask = self.function("gpupool_last_error_is_hopeless")
        except LibraryError:  # an older library cannot tell
            return False
        ask.restype = ct.c_bool
        return bool(ask())

    def call_void(self, symbol: str, *args: object) -> None:
        self.function(symbol)(*args)

    def discard(self, *handles: int) -> None:
        """Ends handles that an exception kept from their objects. Twice is harmless."""
        for handle in filter(None, handles):
            self.call_void("gpupool_discard", ct.c_uint64(handle))

    def free(self, symbol: str, owner: object, ptrs: Any, *stream: object) -> None:
        """Frees an address, or an array of them, that an exception kept from the caller."""
        if not isinstance(ptrs, ct.Array):
            if ptrs:
                self.call_void(symbol, owner, ptrs, *stream)
        elif any(ptrs):
            self.call_void(symbol, owner, ptrs, ct.c_size_t(len(ptrs)), *stream)

    def error(self, status: int) -> Error:
        return from_status(status, self.function("gpupool_last_error")().decode(errors="replace"))

    def take_string(self, address: int | None) -> str:
        text = ct.string_at(address or 0).decode(errors="replace")
        self.call_void("gpupool_string_free", ct.c_void_p(address))
        return text

    def _function(self, symbol: str) -> Any:
        dll = self._dll or self._load()
        try:
            return getattr(dll, symbol)
        except AttributeError:
            message = f"{dll._name} is older than this package: it lacks {symbol}. {_REMEDY}"
            raise LibraryError(message) from None

    def _load(self) -> ct.CDLL:
        with self._lock:
            if self._dll is None:
                dll = self._open()
                dll.gpupool_last_error.restype = ct.c_char_p
                self._bind(dll)
                # The library's own exit handler is too late: no callback may reach an
                # interpreter that is finalizing.
                atexit.register(dll.gpupool_quiesce)
                self._dll = dll
            return self._dll

    def _open(self) -> ct.CDLL:
        path = _path()
        try:
            dll = ct.CDLL(path)
            version = dll.gpupool_abi_version()
        except (OSError, AttributeError) as cause:
            raise LibraryError(f"Cannot load the gpupool library ({cause}). {_REMEDY}") from None
        if version != self._abi_version:
            raise LibraryError(
                f"{path} has ABI version {version}, but this package needs version "
                f"{self._abi_version}. {_REMEDY}"
            )
        return dll

    def _bind(self, dll: ct.CDLL) -> None:
        if self._binding not in ("", "ctypes", "native"):
            raise LibraryError(
                f"GPUPOOL_BINDING is {self._binding!r}: it must be ctypes or native."
            )
        if self._compiled or self._binding == "native":
            native_calls = self.compiled().bind(dll._handle)
            if self.native:
                self._calls.update(native_calls)
                _methods.install(self.native)
