import os
import re
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["python.md", "frameworks.md"])
def test_the_manuals_samples(python, np, page):
    manual = Path(__file__).parents[2] / "docs" / page
    if not manual.exists():
        pytest.skip("needs the docs of a checkout")
    samples = re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)
    assert samples
    for sample in samples:
        python(sample)


def test_importing_loads_nothing(python):
    python("""
        import sys
        assert "libgpupool" not in open("/proc/self/maps").read()
        assert "numpy" not in sys.modules
    """)


def test_numpy_is_optional(python):
    python("""
        import sys
        sys.modules["numpy"] = None
        with gpupool.Pool(DEVICE) as pool:
            stream = pool.new_stream()
            whole, half = pool.alloc((1, 2), "int64"), pool.alloc(1, "float16")
            whole.fill(3, stream)
            half.fill(1, stream)
            assert whole.download().tolist() == [[3, 3]]
            assert bytes(half.download()) == b"\\x00\\x3c"
    """)


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "Cannot load"), ("int gpupool_abi_version(void) { return 999; }", "ABI version 999")],
)
def test_an_unusable_library_says_what_to_do(python, tmp_path, source, message):
    library = tmp_path / "libgpupool.so"
    if source:
        compile_it = [os.environ.get("CC", "cc"), "-shared", "-xc", "-", "-o", library]
        subprocess.run(compile_it, input=source, text=True, check=True)
    script = f"""
        try:
            gpupool.Pool()
        except gpupool.LibraryError as error:
            assert {message!r} in str(error) and "make lib" in str(error), error
        else:
            raise SystemExit("it loaded")
    """
    python(script, GPUPOOL_LIBRARY=str(library))


def test_a_forked_child_is_told_to_use_spawn(python):
    python("""
        import gc, os, sys
        pool = gpupool.Pool(DEVICE)
        stream = pool.new_stream()
        kept, dropped = pool.alloc(3), pool.alloc(3)
        kept.upload(b"abc", stream)
        if os.fork() == 0:
            del dropped
            gc.collect()
            kept.close()
            try:
                pool.alloc(1)
            except gpupool.ForkedError as error:
                assert "spawn" in str(error)
                sys.exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        assert bytes(kept.download()) == b"abc"
    """)


def test_a_child_forked_before_first_use_works(python):
    python("""
        import os
        if os.fork() == 0:
            os._exit(gpupool.Pool(DEVICE).alloc(7).info().count)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """)


def test_exit_with_live_objects_and_queued_host_functions(python, device):
    script = """
        import time
        pool = gpupool.Pool(DEVICE)
        stream = pool.new_stream()
        buffers = [pool.alloc(4096, stream=stream) for _ in range(20)]
        guard, tx = buffers[0].write(stream), pool.stage(stream)
        pool.on_pressure(print)
        for buf in buffers[1:]:
            buf.fill(1, stream)
            stream.enqueue(lambda: time.sleep(0.001))
            stream.fence().notify(lambda error: None)
    """
    for _ in range(100 if device == "host" else 10):  # starting CUDA takes a second or so
        python(script)


def test_exit_with_a_host_function_that_never_returns(python):
    python("""
        import threading
        stream, started = gpupool.Pool(DEVICE).new_stream(), threading.Event()
        stream.enqueue(lambda: (started.set(), threading.Event().wait()))
        started.wait()
    """)
