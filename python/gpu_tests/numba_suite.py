"""Runs a slice of the tests that ship inside numba.cuda, with gpupool as the allocator.

A test that fails is run again under Numba's own allocator, and counts unless it fails there too.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest

MODULES = [
    "cudadrv.test_array_attr",
    "cudadrv.test_cuda_array_slicing",
    "cudadrv.test_cuda_devicerecord",
    "cudadrv.test_cuda_memory",
    "cudadrv.test_cuda_ndarray",
    "cudadrv.test_deallocations",
    "cudadrv.test_events",
    "cudadrv.test_host_alloc",
    "cudadrv.test_managed_alloc",
    "cudadrv.test_pinned",
    "cudadrv.test_streams",
    "cudapy.test_cuda_array_interface",
    "cudapy.test_laplace",
    "cudapy.test_matmul",
    "cudapy.test_vectorize_device",
]


def restore_row_stack():
    """numba-cuda 0.30 compiles no kernel without this name, which NumPy 2.5 removed."""
    vars(numpy).setdefault("row_stack", numpy.vstack)


def pytest_configure():
    restore_row_stack()


@pytest.fixture(scope="class")
def initialize_from_pytest_config():
    """Numba's tests ask for this fixture, which is in its repository and not in its package."""


def run(module, manager):
    """Returns the outcome of each test, and what pytest printed."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        options = ["-q", "--tb=short", "-pno:cacheprovider", "-pnumba_suite"]
        options += ["--import-mode=importlib", f"--junitxml={report}", "--pyargs"]
        settings = {"NUMBA_CUDA_MEMORY_MANAGER": manager, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options, f"numba.cuda.tests.{module}"],
            cwd=Path(__file__).parent,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode < 0 or not report.exists():
            return {"the process": "failed"}, done.stdout
        cases = ElementTree.parse(report).iter("testcase")
        return {f"{c.get('classname')}.{c.get('name')}": outcome(c) for c in cases}, done.stdout


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def check(module):
    outcomes, printed = run(module, "gpupool.numba")
    if "failed" in outcomes.values():
        print(printed[-6000:])
        for test, stock in run(module, "default")[0].items():
            if stock == outcomes.get(test) == "failed":
                outcomes[test] = "failed without gpupool too"
    print(module, count(list(outcomes.values())))
    return list(outcomes.values())


def count(outcomes):
    return ", ".join(f"{outcomes.count(kind)} {kind}" for kind in sorted(set(outcomes)))


def main():
    if not os.environ.get("GPUPOOL_TEST_DEVICE", "").startswith("cuda"):
        print("needs a GPU: set GPUPOOL_TEST_DEVICE=cuda")
        sys.exit(77)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        outcomes = [each for module in threads.map(check, MODULES) for each in module]
    print("In all:", count(outcomes))
    sys.exit("failed" in outcomes or outcomes.count("passed") < len(outcomes) / 2)


if __name__ == "__main__":
    main()
