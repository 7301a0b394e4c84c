"""`python -m gpupool run`, with a CuPy of a few lines so that it needs no GPU."""

import os
import subprocess
import sys
import textwrap

import pytest

_CUPY = """
import sys, types
cuda = runtime = stream = _BaseStream = sys.modules[__name__]
get_current_stream = getDevice = allocator = None
begin_capture = end_capture = print

BaseMemory = types.SimpleNamespace

class MemoryPointer:
    def __init__(self, mem, offset):
        pass

class MemoryPool:
    def total_bytes(self):
        return 0

    free_all_blocks = n_free_blocks = used_bytes = free_bytes = get_limit = set_limit = total_bytes

_default_memory_pool = MemoryPool()

def get_default_memory_pool():
    return _default_memory_pool

def set_allocator(function):
    global allocator
    allocator = type(function.__self__).__module__.split(".")[0]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "cupy.py").write_text(_CUPY)
    paths = [str(tmp_path), *map(os.path.abspath, sys.path)]

    def run(script, *arguments, options=(), target=("script.py",)):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        return subprocess.run(
            [sys.executable, *options, "-m", "gpupool", "run", *target, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            capture_output=True,
            text=True,
            timeout=45,
        )

    return run


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]])
def test_the_script_runs_as_under_plain_python(run, target):
    script = """
        import sys
        print(__name__, sys.argv[1:], sys.flags.optimize, {"torch", "cupy"} & set(sys.modules))
        sys.exit(3)
    """
    done = run(script, "-h", "a b", options=["-O"], target=target)
    assert (done.returncode, done.stdout) == (3, "__main__ ['-h', 'a b'] 1 set()\n")


def test_a_framework_gets_the_pool_on_import_in_children_too(run):
    done = run("""
        import multiprocessing, os

        def report():
            import cupy
            loaded = "libgpupool" in open("/proc/self/maps").read()
            print(cupy.allocator, os.environ["NUMBA_CUDA_MEMORY_MANAGER"], loaded, flush=True)

        if __name__ == "__main__":
            report()
            multiprocessing.get_context("spawn").Process(target=report).start()
    """)
    assert done.stdout + done.stderr == "gpupool gpupool.numba False\n" * 2


def test_a_script_may_also_install_it(run):
    done = run("import gpupool; gpupool.cupy.install(); import cupy; print(cupy.allocator)")
    assert done.stdout + done.stderr == "gpupool\n"


def test_the_sites_own_customization_still_runs(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    assert run("import sys; print(sys.customized)").stdout == "True\n"


def test_no_script_is_a_usage_error(run):
    done = run("", target=[])
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")


def test_closing_a_device_through_numba_closes_its_pool_first(run, tmp_path):
    driver = tmp_path / "numba/cuda/cudadrv/driver.py"
    driver.parent.mkdir(parents=True)
    for package in list(driver.parents)[:3]:
        (package / "__init__.py").touch()
    driver.write_text(
        "class Device:\n id, primary_context = 3, None\n reset = lambda _: print('reset')"
    )
    done = run("""
        import sys
        # An installed numba-cuda would put itself in the stand-in's place.
        sys.meta_path[:] = [f for f in sys.meta_path if type(f).__name__ != "NumbaCudaFinder"]
        import cupy, gpupool
        from numba.cuda.cudadrv.driver import Device
        gpupool.close_default_pool = print
        Device().reset()
    """)
    assert done.stdout + done.stderr == "cuda:3\nreset\n"
