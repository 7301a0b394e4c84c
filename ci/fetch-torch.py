"""Usage: fetch-torch.py VERSION DIRECTORY

Fills DIRECTORY as pip would fill site-packages for that PyTorch, but with only what the adapter is
compiled against. That is some 11 MB, of wheels that hold nearly a gigabyte.
"""

import re
import runpy
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

KEPT = [
    "torch-*.dist-info/METADATA",
    "torch/version.py",
    "torch/include/ATen/core/CachingHostAllocator.h",
    "torch/include/c10/*",
    "torch/include/torch/headeronly/*",
    "torch/lib/libc10*.so",
    "nvidia/*/include/*",
    "nvidia/*/lib/libcudart.so.*",
    "triton/backends/nvidia/include/crt/*",
]


def unpack(requirement: str, site: Path) -> None:
    with tempfile.TemporaryDirectory(dir=site.parent) as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        options = ["--no-deps", "--no-cache-dir", "--only-binary=:all:", "--dest", downloads]
        subprocess.run([*pip, *options, requirement], check=True)
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            kept = [name for name in wheel.namelist() if any(fnmatch(name, each) for each in KEPT)]
            wheel.extractall(site, kept)


def main(version: str, directory: str) -> None:
    target = Path(directory)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        site = Path(scratch, "site")
        unpack(f"torch=={version}.*", site)
        cuda = runpy.run_path(str(site / "torch/version.py"))["cuda"]
        unpack(f"nvidia-cuda-runtime{'-cu12' if cuda.startswith('12.') else ''}=={cuda}.*", site)
        metadata = next(site.glob("torch-*/METADATA")).read_text()
        unpack(re.findall(r"^Requires-Dist: (triton[=~][^;\n]*)", metadata, re.M)[0], site)
        site.rename(target)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
