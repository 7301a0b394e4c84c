import signal
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import gpupool

MIB = 1 << 20


def test_cupy_computes_and_reports_through_the_pool(cupy, pool):
    x = cupy.arange(1024, dtype="float32")
    assert (float(x.sum()), cupy.empty(0).size) == (1023 * 512, 0)
    memory = cupy.get_default_memory_pool()
    assert memory.used_bytes() == pool.stats().live_bytes == x.nbytes
    del x
    assert memory.free_bytes() == memory.total_bytes() > 0
    memory.free_all_blocks()
    assert pool.stats().reserved_bytes == 0


def test_cupy_runs_out_with_its_own_error(cupy):
    cupy.get_default_memory_pool().set_limit(64 * MIB)
    held = cupy.empty(48 * MIB, "uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set"):
        cupy.empty(48 * MIB, "uint8")
    del held
    assert cupy.zeros(48 * MIB, "uint8")[-1].get() == 0


@pytest.mark.parametrize("kind", ["own", "external", "per-thread"])
def test_cupy_frees_in_stream_order(cupy, stalls, kind):
    own = cupy.cuda.Stream(non_blocking=True)
    streams = {"external": cupy.cuda.Stream.from_external(own), "per-thread": cupy.cuda.Stream.ptds}
    stream, other = streams.get(kind, own), cupy.cuda.Stream(non_blocking=True)
    cupy.empty(1)
    for stall in stalls:
        with stall(stream.ptr) as stalled:
            with stream:
                x = cupy.ones(16 * MIB, "uint8")
                y, freed = x + 1, x.data.ptr
                del x
            with other:
                later = [cupy.zeros(16 * MIB, "uint8") for _ in range(4)]
            assert not (stalled and any(abs(z.data.ptr - freed) < z.nbytes for z in later))
        cupy.cuda.Device().synchronize()
        assert (y.get() == 2).all()


def test_installing_takes_nothing_from_cupys_runtime_module():
    cupy = pytest.importorskip("cupy")
    names = set(dir(cupy.cuda.runtime))
    gpupool.cupy.install()
    cupy.empty(1)
    assert names <= set(dir(cupy.cuda.runtime))
    assert cupy.cuda.runtime._getCUDAMajorVersion() >= 12


def test_an_interrupt_is_never_lost_in_cupys_allocations_and_drops(cupy, pool):
    class InterruptError(BaseException):
        pass

    def interrupt(*_):
        fired.append(True)
        raise InterruptError

    signal.signal(signal.SIGALRM, interrupt)
    lost = 0
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True):
        stream.use()
        cupy.empty(1024)
        for turn in range(200):
            fired = []
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 7e-6)
                while not fired:
                    cupy.empty(1024)
                lost += 1
            except InterruptError:
                pass
    assert (lost, cupy.get_default_memory_pool().used_bytes(), pool.stats().live_bytes) == (0, 0, 0)


def test_every_frameworks_arrays_are_aligned_for_textures(torch, cupy, numba, pool):
    runtime, texture = cupy.cuda.runtime, cupy.cuda.texture
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    sampling = texture.TextureDescriptor((runtime.cudaAddressModeClamp,))
    counts, arrays, spacers = [1, 3, 64, 65, 129, 4097, MIB + 1] * 3, [], []
    for count in counts:
        spacers.append(pool.alloc_raw(256))  # The pool's own blocks come in steps of 256 bytes.
        arrays.append(cupy.empty(count, "float32"))
        arrays.append(cupy.asarray(torch.empty(count, device="cuda")))
        arrays.append(cupy.asarray(numba.device_array(count, "float32")))
    assert [array.data.ptr % 512 for array in arrays] == [0] * len(arrays)
    counted = 3 * sum(-(-4 * count // 512) * 512 for count in counts)
    assert pool.stats().live_bytes == counted + 256 * len(spacers)
    for array in arrays:
        linear = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=array, chDesc=channel, sizeInBytes=array.nbytes
        )
        assert texture.TextureObject(linear, sampling).ptr


def test_numba_computes_and_reports_through_the_pool(numba, pool):
    @numba.jit
    def double(x):
        x[numba.grid(1)] *= 2

    x = numba.to_device(np.arange(64, dtype="int32"))
    tail = x[32:]
    double[1, 64](x)
    assert (x.nbytes, pool.stats().live_bytes) == (256, 512)
    with pytest.raises(gpupool.UnsupportedError, match=r"gpupool.*copy_to_host"):
        numba.current_context().get_ipc_handle(x.gpu_data)
    del x
    assert tail.copy_to_host().tolist() == list(range(64, 128, 2))
    del tail
    pool.set_limit(64 * MIB)
    assert 0 < numba.current_context().get_memory_info().free <= 64 * MIB
    with pytest.raises(numba.cudadrv.driver.CudaAPIError, match="out of memory") as caught:
        numba.device_array(128 * MIB, "uint8")
    assert (caught.value.code, pool.stats().live_bytes) == (2, 0)


def test_numba_frees_after_every_stream(numba, stalls):
    stream = numba.stream()
    for stall in stalls:
        x = numba.device_array(16 * MIB, "uint8")
        freed = x.__cuda_array_interface__["data"][0]
        with stall(int(stream)) as stalled:
            x.gpu_data.memset(1, stream=stream)
            del x
            later = [numba.device_array(16 * MIB, "uint8") for _ in range(4)]
            addresses = [z.__cuda_array_interface__["data"][0] for z in later]
            assert not (stalled and any(abs(at - freed) < 16 * MIB for at in addresses))


def test_numba_waits_rather_than_pile_up_freed_arrays(numba, stalls, pool):
    def churn():
        for _ in range(100):
            numba.device_array(32 * MIB, "uint8")

    stream = numba.stream()
    with ThreadPoolExecutor(1) as worker:
        for stall in stalls:
            with stall(int(stream)) as stalled:
                churning = worker.submit(churn)
                wait([churning], timeout=1)
                assert not (stalled and churning.done())
            churning.result()
    assert pool.stats().peak_reserved_bytes <= 16 * 32 * MIB


def test_closing_the_device_gives_all_memory_back(python, tmp_path):
    script = tmp_path / "close.py"
    script.write_text("""
import ctypes, sys
import cupy, torch
from numba import cuda
from gpu_tests import libcuda

def free_gib():
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    libcuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    libcuda.call("cuCtxSetCurrent", context)
    libcuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value / 2**30

live = torch.empty(8 << 30, dtype=torch.uint8, device="cuda"), cupy.empty(8 << 30, "uint8")
torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
if sys.argv[1] == "selected":
    cuda.select_device(0)
before = free_gib()
cuda.close()
print(free_gib() - before)
""")
    # The arrays are large, and the runs take turns, because other tests use the device meanwhile.
    ways = "selected", "unselected"
    freed_gib = {way: float(python("-m", "gpupool", "run", script, way)) for way in ways}
    assert min(freed_gib.values()) > 20, freed_gib


def test_numba_goes_on_after_closing_the_device(python):
    script = """
        import gpupool, numpy
        from numba import cuda
        gpupool.numba.install()
        for n in range(3):
            x = cuda.to_device(numpy.full(4, n))
            print(x.copy_to_host().sum())
            cuda.close()
    """
    assert python(script).split() == ["0", "4", "8"]


@pytest.mark.parametrize(
    ("name", "allocate"),
    [("cupy", "import cupy; x = cupy.empty(4)"), ("numba", "import numba.cuda as c; c.stream()")],
    ids=["cupy", "numba"],
)
def test_a_late_install_says_to_call_it_first(python, name, allocate):
    script = f"""
        import gpupool
        {allocate}
        try:
            gpupool.{name}.install()
        except gpupool.UnsupportedError as error:
            print(error)
    """
    assert f"call gpupool.{name}.install() first" in python(script)


def test_what_one_frees_another_can_use(torch, cupy, numba, pool):
    pool.set_limit(256 * MIB)
    for _ in range(2):
        assert torch.ones(200 * MIB, dtype=torch.uint8, device="cuda")[-1].item() == 1
        assert cupy.zeros(200 * MIB, "uint8")[-1].get() == 0
        assert numba.device_array(200 * MIB, "uint8").size == 200 * MIB
    assert 200 * MIB <= pool.stats().peak_reserved_bytes <= 256 * MIB
    pool.trim()
    assert torch.cuda.memory_reserved() == 0


def test_run_installs_all_three(python, tmp_path):
    script = tmp_path / "all.py"
    script.write_text("""
import cupy, torch
from numba import cuda
arrays = torch.empty(1024, device="cuda"), cupy.empty(1024, "f4"), cuda.device_array(1024, "f4")
print("live", cupy.get_default_memory_pool().used_bytes())
""")
    assert f"live {3 * 4096}\n" in python("-m", "gpupool", "run", script)
