"""CuPy's adapter on the fake GPU. The parts of CuPy that need the CUDA runtime have stand-ins."""

import importlib.util
import os
import textwrap
from pathlib import Path

import pytest

FAKE_GPU = Path(__file__).parents[2] / "build/fake-cuda"

STAND_IN = '''
import ctypes, sys
from contextlib import nullcontext

from cupy_backends.cuda.api import runtime

def export(name, function):
    """Replaces a C function for the Cython modules, and the adapter, that are yet to import it."""
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(runtime.__pyx_capi__[name]), function)

# Each takes a flag, which is 0, and returns an int. Like CuPy's own, abs runs no Python code.
Function = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)
count_devices, get_device = Function(lambda flag: 2), ctypes.CDLL(None).abs
vars(runtime).update(getDevice=int)
{setup}
export("getDeviceCount", count_devices)
export("getDevice", get_device)

import cupy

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

vars(runtime).update(memGetInfo=int, streamBeginCapture=begin, streamEndCapture=end)
vars(cupy.cuda).update(MemoryPool=MemoryPool, Stream=Stream, Device=nullcontext)
cupy.cuda.stream._BaseStream, cupy._default_memory_pool = Stream, MemoryPool()
{variant}
gpupool.cupy.install()
memory, MIB = cupy.get_default_memory_pool(), 1 << 20
'''

VARIANTS = {
    "as released": "",
    # A later CuPy may drop an export, change one's signature, or give a class another field.
    "changed inside": """
        from cupy_backends.cuda import stream as backend
        del runtime.__pyx_capi__["getDevice"]
        backend.__pyx_capi__["get_stream_ptr"] = backend.__pyx_capi__["is_ptds_enabled"]

        class MemoryPointer(cupy.cuda.MemoryPointer):
            __slots__ = ("field",)

        cupy.cuda.MemoryPointer = MemoryPointer
    """,
}


@pytest.fixture(params=VARIANTS)
def under_cupy(python, request):
    if not (FAKE_GPU / "libcuda.so.1").exists():
        pytest.skip("needs the fake GPU: make build/fake-cuda")
    if not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")

    def run(script, setup="", **environment):
        path = os.pathsep.join(filter(None, [str(FAKE_GPU), os.environ.get("LD_LIBRARY_PATH")]))
        variant = textwrap.dedent(VARIANTS[request.param])
        stand_in = STAND_IN.format(setup=setup, variant=variant)
        python(stand_in + textwrap.dedent(script), LD_LIBRARY_PATH=path, **environment)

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


def test_a_block_is_for_the_current_device(under_cupy):
    under_cupy(
        """
        pointer = memory.malloc(700)
        assert (pointer.device_id, pointer.mem.device_id) == (1, 1)
        assert pointer.ptr == pointer.mem.ptr == (pointer + 8).ptr - 8 != 0
        assert [gpupool.default_pool(f"cuda:{i}").stats().live_bytes for i in (0, 1)] == [0, 1024]
        """,
        setup="get_device, runtime.getDevice = Function(lambda flag: 1), lambda: 1",
    )


def test_a_block_is_for_the_current_stream(under_cupy):
    under_cupy("""
        stream = Stream()
        with cupy.cuda.ExternalStream(stream.ptr, 0):
            begin(stream.ptr)
            in_graph = memory.malloc(MIB).ptr
            assert end(stream.ptr) == 0
            assert memory.malloc(MIB).ptr != in_graph
    """)


def test_cupys_public_interface_is_called_only_where_a_shortcut_is_missing(under_cupy):
    under_cupy("""
        from cupy_backends.cuda import stream as backend
        from gpupool import _cupy_pool
        asked = []
        get_stream, is_changed = cupy.cuda.get_current_stream, "MemoryPointer" in globals()

        class Pointer(cupy.cuda.MemoryPointer):
            __slots__ = ()

            def __init__(self, *args):
                asked.append("pointer")
                super().__init__(*args)

        cupy.cuda.MemoryPointer = Pointer
        runtime.getDevice = lambda: asked.append("device") or 0
        cupy.cuda.get_current_stream = lambda device: asked.append("stream") or get_stream(device)
        malloc = _cupy_pool.MemoryPool().malloc
        malloc(1)
        asked.clear()
        malloc(1)
        on_13 = ["stream"] * ("get_stream_ptr" not in backend.__pyx_capi__)
        assert asked == (["device", "stream", "pointer"] if is_changed else on_13), asked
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
