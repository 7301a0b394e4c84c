"""How the adapter is built and found. Each check gets a PyTorch whose adapter is cached."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpupool import _adapter

_PACKAGE = Path(_adapter.__file__).parent


def _build_torch(site: Path, package: Path = _PACKAGE, **environment: str) -> tuple[int, str]:
    done = subprocess.run(
        [sys.executable, "-B", "-m", "gpupool", "build-torch"],
        env=os.environ | environment | {"PYTHONPATH": f"{package.parent}{os.pathsep}{site}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def _copy_site(torch: _adapter.Torch, scratch: Path) -> Path:
    site = shutil.copytree(torch.directory.parent, scratch / "site")
    (site / "torch/__init__.py").touch()
    return site


def _replace(path: Path, old: str, new: str) -> None:
    assert old in path.read_text(), f"{path} lacks {old}"
    path.write_text(path.read_text().replace(old, new, 1))


def an_image_with_no_compiler_uses_an_adapter_built_elsewhere(
    torch: _adapter.Torch, scratch: Path
) -> None:
    site = _copy_site(torch, scratch)
    status, built = _build_torch(site)
    assert (status, built) == (0, f"{_adapter.build(torch)}\n"), built

    package = shutil.copytree(_PACKAGE, scratch / "elsewhere/gpupool")
    shutil.copy(_PACKAGE.parents[1] / "include/gpupool.h", package / "_torch")
    for unneeded in "torch/include", "triton", "nvidia":
        shutil.rmtree(site / unneeded)
    cache = scratch / "cache"
    cache.mkdir()
    adapter = Path(shutil.copy(built.strip(), cache))
    cache.chmod(0o555)
    found = _build_torch(site, package, GPUPOOL_CACHE=str(cache), CXX="absent", CUDA_HOME="/absent")
    assert found == (0, f"{adapter}\n"), found
    assert list(cache.iterdir()) == [adapter]  # root could have written in spite of the mode


def another_build_of_pytorch_does_not_get_that_adapter(
    torch: _adapter.Torch, scratch: Path
) -> None:
    site = _copy_site(torch, scratch)
    _replace(site / "torch/version.py", "git_version = '", "git_version = 'other")
    cache = scratch / "cache"
    cache.mkdir()
    shutil.copy(_adapter.build(torch), cache)
    status, said = _build_torch(site, GPUPOOL_CACHE=str(cache), CXX="absent")
    assert status == 1 and "needs a C++ compiler" in said and "build-torch" in said, said


def a_cache_that_cannot_be_written_is_named(torch: _adapter.Torch, scratch: Path) -> None:
    (scratch / "file").touch()
    status, said = _build_torch(_copy_site(torch, scratch), GPUPOOL_CACHE=f"{scratch}/file/cache")
    assert status == 1 and "set GPUPOOL_CACHE" in said, said


def a_new_hook_in_any_base_class_is_refused(torch: _adapter.Torch, scratch: Path) -> None:
    site = _copy_site(torch, scratch)
    for header, known, new in [
        ("c10/core/Allocator.h", "virtual DataPtr allocate(", "first"),
        ("c10/core/CachingDeviceAllocator.h", "virtual bool initialized(", "second"),
        ("c10/cuda/CUDACachingAllocator.h", "virtual void init(", "third"),
        ("ATen/core/CachingHostAllocator.h", "virtual HostStats get_stats(", "fourth"),
    ]:
        _replace(site / "torch/include" / header, known, f"virtual void {new}Hook() {{}}\n{known}")
    status, said = _build_torch(site, GPUPOOL_CACHE=str(scratch))
    assert status == 1 and "new hooks (firstHook, secondHook, thirdHook, fourthHook)" in said, said


def an_old_pytorch_is_refused(torch: _adapter.Torch, scratch: Path) -> None:
    site = _copy_site(torch, scratch)
    _replace(site / "torch/version.py", "__version__ = '", "__version__ = '2.9.1' # ")
    status, said = _build_torch(site)
    assert status == 1 and "PyTorch 2.9.1" in said and "too old" in said, said


CHECKS = [
    an_image_with_no_compiler_uses_an_adapter_built_elsewhere,
    another_build_of_pytorch_does_not_get_that_adapter,
    a_cache_that_cannot_be_written_is_named,
    a_new_hook_in_any_base_class_is_refused,
    an_old_pytorch_is_refused,
]
