"""Compiles the C++ allocator in _torch/ against the installed PyTorch, and caches the result."""

import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
from pathlib import Path

import torch

from ._errors import UnsupportedError

TESTED_VERSION = "2.11"

_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "_torch"
_TORCH = Path(torch.__file__).parent


def build() -> Path:
    """Returns the adapter's path. Of several processes, one compiles and the others wait."""
    sources = "".join(path.read_text() for path in sorted(_SOURCES.glob("*pp")))
    _check_interface(sources)
    header = _gpupool_header()
    command = _command()
    inputs = [sources, header.read_text(), torch.__version__, torch.version.git_version, *command]
    digest = hashlib.sha256("\0".join(map(str, inputs)).encode()).hexdigest()
    cache = _cache_directory()
    adapter = cache / f"torch-{digest[:20]}.so"
    if adapter.exists():
        return adapter
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with adapter.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not adapter.exists():
                # Machines that share the directory may not share its locks.
                partial = adapter.with_suffix(f".{os.uname().nodename}.partial")
                _compile([*command, f"-I{header.parent}", "-o", str(partial)])
                partial.replace(adapter)
    except OSError as cause:
        raise UnsupportedError(
            f"gpupool cannot write its PyTorch adapter ({cause}): "
            "set GPUPOOL_CACHE to a writable directory"
        ) from None
    return adapter


def _cache_directory() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("GPUPOOL_CACHE") or caches / "gpupool")


def _gpupool_header() -> Path:
    packaged = _SOURCES / "gpupool.h"
    return packaged if packaged.exists() else _PACKAGE.parents[1] / "include/gpupool.h"


def _misfit(why: str) -> UnsupportedError:
    return UnsupportedError(
        f"gpupool's adapter, which is tested with PyTorch {TESTED_VERSION}, cannot be built for "
        f"PyTorch {torch.__version__}, so nothing was installed: {why}"
    )


def _check_interface(sources: str) -> None:
    """Refuses a PyTorch with a hook that the adapter lacks. Its default may be to do nothing."""
    header = (_TORCH / "include/c10/cuda/CUDACachingAllocator.h").read_text()
    interface = header.partition("class CUDAAllocator")[2].partition("\n};")[0]
    hooks = re.findall(r"^\s*virtual\b[^(;]*?\s(\w+)\(", interface, re.MULTILINE)
    if unknown := [hook for hook in hooks if f" {hook}(" not in sources]:
        raise _misfit(f"its allocator has new hooks ({', '.join(unknown)})")


def _command() -> list[str]:
    runtime = _cuda_runtime()
    return [
        *shlex.split(os.environ.get("CXX") or "g++"),
        *("-std=c++17", "-O2", "-DNDEBUG", "-Wall", "-shared", "-fPIC", "-fno-plt"),
        "-fvisibility=hidden",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{path}" for path in [_TORCH / "include", *_cuda_includes(runtime)]),
        "-xc++",
        "-",
        "-xnone",
        *(str(_TORCH / "lib" / name) for name in ("libc10.so", "libc10_cuda.so")),
        *(str(runtime), "-ldl", "-pthread", "-Wl,--no-undefined"),
    ]


def _cuda_runtime() -> Path:
    """Finds the very library that PyTorch has loaded."""
    loaded = re.search(r"/.*/libcudart[-.][^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
    if not loaded:
        raise _misfit("it has not loaded the CUDA runtime as a shared library")
    return Path(loaded[0])


def _cuda_includes(runtime: Path) -> list[Path]:
    """The runtime's wheel lacks a few headers, which a toolkit has, and so does Triton."""
    roots = [runtime.parents[1], Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        roots.append(Path(triton.origin).parent / "backends/nvidia")
    return [root / "include" for root in roots if (root / "include").is_dir()]


def _compile(command: list[str]) -> None:
    # The source comes in this way so that where gpupool lies is no part of the cache's key.
    source = f'#include "{_SOURCES / "allocator.cpp"}"\n'
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as cause:
        raise _misfit(f"it needs a C++ compiler ({cause}); install g++, or set CXX") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise _misfit("\n".join(["the compiler says", *(errors[:10] or [done.stderr])]))
