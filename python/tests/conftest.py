import contextlib
import os
import subprocess
import sys
import textwrap
import threading

import pytest

import gpupool

DEVICE = os.environ.get("GPUPOOL_TEST_DEVICE", "host")


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def pool():
    with gpupool.Pool(DEVICE) as pool:
        yield pool


@pytest.fixture
def stream(pool):
    with pool.new_stream() as stream:
        yield stream


@pytest.fixture
def gpu():
    if not DEVICE.startswith("cuda"):
        pytest.skip("needs a GPU: set GPUPOOL_TEST_DEVICE=cuda")


@pytest.fixture
def np():
    return pytest.importorskip("numpy")


@pytest.fixture
def stalled():
    """Holds a stream back for the length of a with block."""

    @contextlib.contextmanager
    def stall(stream):
        go = threading.Event()
        stream.enqueue(lambda: go.wait(30))
        try:
            yield
        finally:
            go.set()

    return stall


@pytest.fixture
def python():
    """Runs a script, with gpupool imported and DEVICE set, and wants status 0 and no output."""

    def run(script, **environment):
        source = f"import gpupool\nDEVICE = {DEVICE!r}\n{textwrap.dedent(script)}"
        done = subprocess.run(
            [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=45,
        )
        assert (done.returncode, done.stdout + done.stderr) == (0, "")

    return run
