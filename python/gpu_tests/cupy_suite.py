"""Runs a slice of CuPy's own tests. It is also their pytest plug-in.

They are not in CuPy's wheel, so GPUPOOL_CUPY_TESTS names the directory tests/ of its source tree.
"""

import os
from pathlib import Path

import gpupool
from gpu_tests import suites

MODULES = [
    "core_tests/test_dlpack.py",
    "core_tests/test_ndarray_cuda_array_interface.py",
    "cuda_tests/test_graph.py",
    "cuda_tests/test_memory.py",
    "cuda_tests/test_memory_hook.py",
    "cuda_tests/test_pinned_memory.py",
    "cuda_tests/test_runtime.py",
    "cuda_tests/test_stream.py",
    "cuda_tests/test_texture.py",
]


def pytest_configure():
    if os.environ["CUPY_SUITE_ALLOCATOR"] == "gpupool":
        gpupool.cupy.install()


def main():
    if not (tests := os.environ.get("GPUPOOL_CUPY_TESTS")):
        suites.skip("needs CuPy's tests: set GPUPOOL_CUPY_TESTS to tests/ of its source tree")
    root = Path(tests, "cupy_tests").resolve()
    if not root.is_dir():
        raise SystemExit(f"GPUPOOL_CUPY_TESTS is wrong, or not absolute: there is no {root}")
    # CuPy's slow tests fill the device, which the other modules are using.
    options = ["-m", "not slow", "--noconftest", "--disable-warnings"]
    suites.main(
        suites.Suite(
            plugin="cupy_suite",
            options=[*options, "-c", os.devnull, f"--rootdir={root}"],
            modules=[str(root / module) for module in MODULES],
            under_gpupool={"CUPY_SUITE_ALLOCATOR": "gpupool"},
            under_stock={"CUPY_SUITE_ALLOCATOR": "stock"},
        )
    )


if __name__ == "__main__":
    main()
