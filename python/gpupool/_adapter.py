"""Compiles the C++ allocator in _torch/ against a PyTorch, and caches the result.

Nothing here imports PyTorch: a directory with its headers and three of its libraries is enough.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path

from ._errors import UnsupportedError

OLDEST, NEWEST = (2, 10), (2, 16)

_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "_torch"
_FLAGS = ["-O2", "-DNDEBUG", "-Wall", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"]

# The classes whose virtual functions are the allocator's hooks, by header.
_INTERFACES = {
    "c10/core/Allocator.h": "Allocator",
    "c10/core/CachingDeviceAllocator.h": "DeviceAllocator",
    "c10/cuda/CUDACachingAllocator.h": "CUDAAllocator",
    "ATen/core/CachingHostAllocator.h": "HostAllocator",
}


class Torch:
    """The directory of the torch package."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        facts = runpy.run_path(str(directory / "version.py"))
        self.name = f"PyTorch {facts['__version__']}"
        self.version = tuple(map(int, re.findall(r"\d+", facts["__version__"])[:2]))
        self.identity = f"{self.name} {facts['git_version']} {facts['cuda']}"
        if facts["cuda"] is None:
            raise UnsupportedError(f"gpupool needs a CUDA build of PyTorch, not {self.name}")
        if self.version < OLDEST:
            raise self.misfit("it is too old")

    def misfit(self, why: str) -> UnsupportedError:
        tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        return UnsupportedError(
            f"gpupool's adapter, which is tested with PyTorch {tested}, cannot be built for "
            f"{self.name}, so nothing was installed: {why}"
        )

    def hooks(self) -> list[str]:
        hooks = []
        for header, name in _INTERFACES.items():
            path = self.directory / "include" / header
            if not path.is_file():
                raise self.misfit(f"it lacks the header {path}")
            body = re.search(
                rf"^(class|struct) (\w+ )?{name} [:{{].*?^}};", path.read_text(), re.M | re.S
            )
            if not body:
                raise self.misfit(f"{path} does not define {name}")
            hooks += re.findall(r"^\s*virtual\b[^(;]*?\s(\w+)\(", body[0], re.M)
        return hooks

    def cuda_runtime(self) -> Path:
        """The very library that PyTorch has loaded, or else the one in NVIDIA's wheel beside it."""
        loaded = re.findall(r"/.*/libcudart[-.][^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
        for path in *loaded, *self.directory.parent.glob("nvidia/*/lib/libcudart.so.*"):
            return Path(path)
        raise self.misfit("it does not have the CUDA runtime as a shared library")

    def cuda_includes(self) -> list[Path]:
        """The runtime's wheel lacks a few headers, which a toolkit has, and so does Triton."""
        spec = importlib.util.find_spec("triton")
        triton = (
            Path(spec.origin).parent if spec and spec.origin else self.directory.parent / "triton"
        )
        toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
        roots = [self.cuda_runtime().parents[1], toolkit, triton / "backends/nvidia"]
        return [root / "include" for root in roots if (root / "include").is_dir()]

    def compiler(self) -> list[str]:
        """The start of a command that compiles C++ against this PyTorch."""
        new_abi = b"__cxx11" in (self.directory / "lib/libc10.so").read_bytes()
        return [
            *shlex.split(os.environ.get("CXX") or "g++"),
            "-std=c++20" if self.version >= (2, 14) else "-std=c++17",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}",
            *(f"-isystem{path}" for path in [self.directory / "include", *self.cuda_includes()]),
            f"-I{_gpupool_header().parent}",
        ]

    def libraries(self) -> list[Path]:
        names = "libc10.so", "libc10_cuda.so", "libtorch_cpu.so"
        return [*(self.directory / "lib" / name for name in names), self.cuda_runtime()]


def build(torch: Torch) -> Path:
    """Returns the adapter's path. Of several processes, one compiles and the others wait.

    Its name depends on no path and no tool, and finding it takes neither a write nor PyTorch's
    headers, so it can be built in one image and copied to another.
    """
    sources = "".join(path.read_text() for path in sorted(_SOURCES.glob("*pp")))
    inputs = [sources, _gpupool_header().read_text(), torch.identity, os.uname().machine, *_FLAGS]
    digest = hashlib.sha256("\0".join(inputs).encode()).hexdigest()
    adapter = _cache_directory() / f"torch-{digest[:20]}.so"
    if os.path.exists(adapter):
        return adapter
    # A hook's default may be to do nothing, which would compile.
    if unknown := [hook for hook in torch.hooks() if f" {hook}(" not in sources]:
        raise torch.misfit(f"its allocator has new hooks ({', '.join(unknown)})")
    try:
        adapter.parent.mkdir(parents=True, exist_ok=True)
        with adapter.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not adapter.exists():
                # Machines that share the directory may not share its locks.
                partial = adapter.with_suffix(f".{os.uname().nodename}.partial")
                _compile(torch, partial)
                partial.replace(adapter)
    except OSError as cause:
        raise UnsupportedError(
            f"gpupool has no adapter for {torch.name} in {adapter.parent}, and cannot write one "
            f"({cause}): set GPUPOOL_CACHE to a writable directory, or fill it beforehand with "
            "`python -m gpupool build-torch`"
        ) from None
    return adapter


def _cache_directory() -> Path:
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("GPUPOOL_CACHE") or Path(caches, "gpupool")).absolute()


def _gpupool_header() -> Path:
    packaged = _SOURCES / "gpupool.h"
    return packaged if packaged.exists() else _PACKAGE.parents[1] / "include/gpupool.h"


def _compile(torch: Torch, output: Path) -> None:
    inputs = [_SOURCES / "install.cpp", *torch.libraries(), "-ldl", "-pthread"]
    command = [*torch.compiler(), *_FLAGS, *map(str, inputs), "-Wl,--no-undefined", f"-o{output}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as cause:
        raise torch.misfit(
            f"it needs a C++ compiler ({cause}); install g++, set CXX, or copy in the adapter that "
            "`python -m gpupool build-torch` builds where there is one"
        ) from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise torch.misfit("\n".join(["the compiler says", *(errors[:10] or [done.stderr])]))
