"""Tests against the real frameworks. Each needs a fresh process: see run.sh."""

import contextlib
import ctypes
import os
import subprocess
import sys
import textwrap
import threading

import pytest
from numba_suite import restore_row_stack

import gpupool
from gpu_tests.differential.session import new_player


@pytest.fixture(autouse=True)
def gpu(request):
    if not os.environ.get("GPUPOOL_TEST_DEVICE", "").startswith("cuda"):
        pytest.skip("needs a GPU: set GPUPOOL_TEST_DEVICE=cuda")
    if "stalls" in request.fixturenames:
        # A stalled stream holds up those on its hardware queue. More queues make a slower start.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"


@pytest.fixture
def pool():
    return gpupool.default_pool("cuda:0")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    gpupool.torch.install()
    torch.manual_seed(0)
    return torch


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    gpupool.cupy.install()
    return cupy


@pytest.fixture(params=["torch", "cupy"])
def player(request):
    """Each of the two frameworks, installed and warmed up, behind one set of calls."""
    pytest.importorskip(request.param)
    return new_player(request.param, "gpupool")


@pytest.fixture
def numba():
    cuda = pytest.importorskip("numba.cuda")
    restore_row_stack()
    gpupool.numba.install()
    return cuda


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def stalls():
    """Two ways to enter a with block for a CUstream: as a rehearsal, and with the stream stalled.

    The first launch of a kernel loads it, which may wait for a stalled stream: hence the rehearsal.
    The block is told which of the two it is in.
    """
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    semaphore = (ctypes.c_long * 8)()
    libc.sem_init(semaphore, 0, 0)

    @contextlib.contextmanager
    def stall(handle):
        # A host function in Python would need the GIL.
        assert driver.cuLaunchHostFunc(ctypes.c_void_p(handle), libc.sem_wait, semaphore) == 0
        watchdog = threading.Timer(20, libc.sem_post, [semaphore])
        watchdog.start()
        try:
            yield True
            assert watchdog.is_alive(), "the host waited for the stalled stream"
        finally:
            watchdog.cancel()
            libc.sem_post(semaphore)

    def rounds():
        for way in lambda _handle: contextlib.nullcontext(False), stall:
            yield way
            assert driver.cuCtxSynchronize() == 0

    return rounds()


@pytest.fixture
def python():
    """Runs Python on a script or on arguments, wants status 0, and returns what it printed."""

    def run(script, *arguments, **environment):
        command = [script, *arguments] if arguments else ["-c", textwrap.dedent(script)]
        done = subprocess.run(
            [sys.executable, "-X", "faulthandler", *map(str, command)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            text=True,
            timeout=85,
        )
        print(done.stdout)
        assert done.returncode == 0
        return done.stdout

    return run
