"""Runs a slice of the tests that ship inside numba.cuda. It is also their pytest plug-in."""

import numpy
import pytest

from gpu_tests import suites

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


if __name__ == "__main__":
    suites.main(
        suites.Suite(
            plugin="numba_suite",
            options=["--pyargs"],
            modules=[f"numba.cuda.tests.{module}" for module in MODULES],
            under_gpupool={"NUMBA_CUDA_MEMORY_MANAGER": "gpupool.numba"},
            under_stock={"NUMBA_CUDA_MEMORY_MANAGER": "default"},
        )
    )
