"""Tests the PyTorch adapter with no GPU, against the real allocator library of each version named.

`make test-frameworks` runs this, by default for the oldest and the newest version. It leaves
build/torch/VERSION/program, which is self-contained: on a machine with a GPU, run `cases` in it.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import building

from gpupool import UnsupportedError, _adapter

HERE = Path(__file__).parent.absolute()
ROOT = HERE.parents[1]
BUILD = ROOT / "build/torch"


def call(*command: object, source: str | None = None) -> None:
    subprocess.run(list(map(str, command)), input=source, text=True, check=True)


def compile_mock(output: Path, source: str, *flags: object) -> Path:
    output.parent.mkdir(parents=True, exist_ok=True)
    options = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread"]
    call(os.environ.get("CC", "cc"), *options, "-o", output, HERE / "mocks" / source, *flags)
    return output


def build_driver() -> Path:
    """Returns a directory with the libraries that NVIDIA's driver would have installed."""
    fake, driver = ROOT / "build/fake-cuda", BUILD / "driver"
    include = subprocess.check_output(["ci/cuda-headers.sh"], cwd=ROOT, text=True).strip()
    if not include:
        sys.exit("The fake GPU needs cuda.h.")
    link = [f"-L{fake}", "-Wl,--no-as-needed", "-lfake", f"-Wl,-rpath,{fake}"]
    compile_mock(driver / "libcuda.so.1", "reused_handles.c", f"-I{include}", *link)
    compile_mock(driver / "libnvidia-ml.so.1", "nvml.c")
    return driver


def build_host_allocator(torch: _adapter.Torch) -> None:
    """Stands in for a library of hundreds of megabytes, which needs gigabytes of NVIDIA's."""
    source, output = HERE / "mocks/host_allocator.cpp", torch.directory / "lib/libtorch_cpu.so"
    if not output.exists() or source.stat().st_mtime > output.stat().st_mtime:
        others = [library for library in torch.libraries() if library != output]
        options = ["-O2", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{output.name}"]
        call(*torch.compiler(), *options, source, *others, "-o", output)


def build_program(torch: _adapter.Torch, directory: Path) -> Path:
    directory.mkdir(exist_ok=True)
    libraries = [*torch.libraries(), ROOT / "build/libgpupool.so"]
    for library in libraries:
        shutil.copy(library, directory)
    shutil.copy(_adapter.build(torch), directory / "adapter.so")
    program = directory / "cases"
    inputs = [*HERE.glob("cases/*"), ROOT / "include/gpupool.h", Path(__file__)]
    if not program.exists() or any(p.stat().st_mtime > program.stat().st_mtime for p in inputs):
        # As one unit, the cases read PyTorch's headers once.
        source = "".join(f'#include "{path}"\n' for path in sorted(HERE.glob("cases/*.cpp")))
        call(
            *(
                *torch.compiler(),
                "-O1",
                "-Wall",
                "-fmax-errors=10",
                "-pthread",
                "-xc++",
                "-",
                "-o",
                program,
            ),
            *(f"-L{directory}", *(f"-l:{library.name}" for library in libraries), "-ldl"),
            "-Wl,--disable-new-dtags,-rpath,$ORIGIN",
            source=source,
        )
    return program


def run_cases(torch: _adapter.Torch, driver: Path, directory: Path) -> tuple[int, int]:
    includes = [f"-isystem{path}" for path in torch.cuda_includes()]
    link = [f"-L{driver}", "-l:libcuda.so.1"]
    runtime = compile_mock(directory / "runtime.so", "runtime.c", *includes, *link)
    done = subprocess.run(
        [build_program(torch, directory / "program")],
        env=os.environ | {"LD_LIBRARY_PATH": str(driver), "LD_PRELOAD": str(runtime)},
        stdout=subprocess.PIPE,
        text=True,
    )
    summary = re.search(r"^(\d+) passed, (\d+) failed\n\Z", done.stdout, re.M)
    print(done.stdout[: summary.start() if summary else None], end="")
    return (int(summary[1]), int(summary[2])) if summary else (0, 1)


def run_building_checks(torch: _adapter.Torch) -> tuple[int, int]:
    failed = 0
    for check in building.CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                check(torch, Path(scratch))
            except AssertionError:
                traceback.print_exc()
                failed += 1
    return len(building.CHECKS) - failed, failed


def test_version(version: str, driver: Path) -> tuple[int, int]:
    site = BUILD / version / "site"
    if not all((site / "torch/include" / header).exists() for header in _adapter._INTERFACES):
        shutil.rmtree(site, ignore_errors=True)
        call(sys.executable, ROOT / "ci/fetch-torch.py", version, site)
    torch = _adapter.Torch(site / "torch")
    build_host_allocator(torch)
    results = run_cases(torch, driver, site.parent), run_building_checks(torch)
    passed, failed = map(sum, zip(*results, strict=True))
    return passed, failed


def main(versions: list[str]) -> None:
    os.environ["GPUPOOL_CACHE"] = str(BUILD / "cache")
    os.environ["CXX"] = f"{os.environ.get('CXX') or 'g++'} -Werror"
    driver = build_driver()
    all_passed = all_failed = 0
    for version in versions or [f"{a}.{b}" for a, b in (_adapter.OLDEST, _adapter.NEWEST)]:
        try:
            passed, failed = test_version(version, driver)
        except (subprocess.CalledProcessError, UnsupportedError) as error:
            print(error)
            passed, failed = 0, 1
        print(f"PyTorch {version}: {passed} passed, {failed} failed", flush=True)
        all_passed, all_failed = all_passed + passed, all_failed + failed
    print(f"{all_passed} passed, {all_failed} failed")
    sys.exit(all_failed > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
