"""CuPy's adapter on the fake GPU. The parts of CuPy that need the CUDA runtime have stand-ins."""

import importlib.util
import os
import textwrap
from pathlib import Path

import pytest

FAKE_GPU = Path(__file__).parents[2] / "build/fake-cuda"

STAND_IN = """
import ctypes, sys
from contextlib import nullcontext
from types import SimpleNamespace as Names

import cupy
from cupy.cuda import runtime

libcuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
libcuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
libcuda.cuCtxSetCurrent(context)

def begin(handle):
    assert libcuda.cuStreamBeginCapture_v2(ctypes.c_void_p(handle), 0) == 0

def end(handle):
    return libcuda.cuStreamEndCapture(ctypes.c_void_p(handle), ctypes.byref(ctypes.c_void_p()))

class Stream:
    device_id = 0

    def __init__(self):
        handle = ctypes.c_void_p()
        assert libcuda.cuStreamCreate(ctypes.byref(handle), 1) == 0
        self.ptr = handle.value

    def begin_capture(self):
        begin(self.ptr)

    def end_capture(self):
        return end(self.ptr)

class MemoryPool:
    def malloc(self, size):
        return "CuPy's own"

    free_all_blocks = n_free_blocks = used_bytes = free_bytes = set_limit = malloc
    total_bytes = get_limit = lambda self: 0

vars(runtime).update(getDevice=int, memGetInfo=int, streamBeginCapture=begin, streamEndCapture=end)
vars(cupy.cuda).update(MemoryPool=MemoryPool, Stream=Stream, Device=nullcontext)
cupy.cuda.stream._BaseStream, cupy._default_memory_pool = Stream, MemoryPool()
cupy.cuda.get_current_stream = {0: Names(ptr=0)}.get  # which, like CuPy's, runs no Python code
gpupool.cupy.install()
memory, MIB = cupy.get_default_memory_pool(), 1 << 20
"""


@pytest.fixture
def under_cupy(python):
    if not (FAKE_GPU / "libcuda.so.1").exists():
        pytest.skip("needs the fake GPU: make build/fake-cuda")
    if not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")

    def run(script, **environment):
        path = os.pathsep.join(filter(None, [str(FAKE_GPU), os.environ.get("LD_LIBRARY_PATH")]))
        python(STAND_IN + textwrap.dedent(script), LD_LIBRARY_PATH=path, **environment)

    return run


def test_blocks_are_aligned_counted_and_freed(under_cupy):
    under_cupy("""
        held = [memory.malloc(size) for size in (0, 1, 700)]
        described = [(pointer.ptr % 512, pointer.mem.size, pointer.device_id) for pointer in held]
        assert described == [(0, 0, 0), (0, 1, 0), (0, 700, 0)]
        assert (memory.used_bytes(), memory.malloc.__self__) == (1536, memory)
        del held
        memory.free_all_blocks()
        assert memory.total_bytes() == 0
    """)


def test_running_out_raises_cupys_error_and_a_low_limit_is_accepted(under_cupy):
    under_cupy("""
        held = memory.malloc(64 * MIB)
        memory.set_limit(32 * MIB)
        for size in 64 * MIB, 1 << 50:
            try:
                memory.malloc(size)
                sys.exit("it fitted")
            except cupy.cuda.memory.OutOfMemoryError:
                pass
        del held
        memory.free_all_blocks()
        assert (memory.get_limit(), gpupool.default_pool("cuda:0").available()) == (32 * MIB,) * 2
    """)


def test_garbage_is_collected_only_for_a_request_that_might_fit(under_cupy):
    under_cupy("""
        import gc
        collections = []
        gc.collect = lambda: collections.append(True)
        memory.set_limit(64 * MIB)
        held = memory.malloc(48 * MIB)
        for size, expected in (65 * MIB, 0), (48 * MIB, 1):
            try:
                memory.malloc(size)
                sys.exit("it fitted")
            except cupy.cuda.memory.OutOfMemoryError:
                assert len(collections) == expected
    """)


def test_no_interrupt_is_lost_and_none_leaks(under_cupy):
    under_cupy("""
        import signal
        memory.malloc(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + turn * 1e-6)
                for _ in range(10_000_000):
                    cupy.cuda.alloc(MIB)
                sys.exit("an interrupt was lost")
            except KeyboardInterrupt:
                pass
        assert memory.used_bytes() == 0
    """)


def test_an_array_may_die_in_a_host_function(under_cupy):
    under_cupy("""
        held = [memory.malloc(MIB)]
        stream = gpupool.default_pool("cuda:0").new_stream()
        stream.enqueue(held.clear)
        stream.synchronize()
        assert (held, memory.used_bytes()) == ([], 0)
    """)


def test_memory_stays_with_its_stream_for_just_the_length_of_a_capture(under_cupy):
    under_cupy("""
        stream = Stream()
        for begin_capture, end_capture in [
            (stream.begin_capture, stream.end_capture),
            (lambda: runtime.streamBeginCapture(stream.ptr),
             lambda: runtime.streamEndCapture(stream.ptr)),
            (stream.begin_capture, lambda: end(stream.ptr)),  # as another library would end it
        ]:
            begin_capture()
            memory.malloc(64 * MIB)
            memory.free_all_blocks()
            assert memory.total_bytes() == 64 * MIB
            assert end_capture() == 0
            memory.free_all_blocks()
            assert memory.total_bytes() == 0
    """)


def test_threads_go_on_allocating_after_a_device_reset(under_cupy):
    under_cupy("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as threads:
            for _ in range(50):
                gpupool.close_default_pool("cuda:0")
                arrays = list(threads.map(memory.malloc, [MIB] * 4))  # and the old ones are dropped
                assert memory.used_bytes() == 4 * MIB
    """)


def test_cupy_keeps_its_own_pool_between_gpus_that_are_not_peers(under_cupy):
    under_cupy(
        """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            assert (memory.malloc(1), memory.total_bytes()) == ("CuPy's own", 0)
        assert "CUDA_VISIBLE_DEVICES" in str(caught[0].message)
        """,
        FAKE_CUDA="no-peers",
    )


def test_installing_leaves_the_runtime_its_private_functions(under_cupy):
    under_cupy("assert cupy.cuda.runtime is runtime and runtime._getLocalRuntimeVersion")
