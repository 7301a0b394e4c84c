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


def test_a_cupy_array_may_be_dropped_on_another_stream_that_uses_it(cupy, stalls):
    maker, user = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    for stall in stalls:
        with maker:
            x = cupy.ones(16 * MIB, "uint8")
        maker.synchronize()
        with stall(user.ptr) as stalled:
            with user:
                y, freed = x + 1, x.data.ptr
                del x
            with maker:
                later = [cupy.zeros(16 * MIB, "uint8") for _ in range(4)]
            assert not (stalled and any(abs(z.data.ptr - freed) < z.nbytes for z in later))
        cupy.cuda.Device().synchronize()
        assert (y.get() == 2).all()


def test_cupy_graphs_keep_their_memory(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.ones(MIB, "float32")
        y = (x + x) * x
        stream.begin_capture()
        y = (x + x) * x
        graph = stream.end_capture()
        bystanders = [cupy.zeros_like(x) for _ in range(4)]
        x.fill(3)
        graph.launch(stream)
        assert (y.get() == 18).all()
        assert not any(each.get().any() for each in bystanders)


def test_numba_computes_and_reports_through_the_pool(numba, pool):
    @numba.jit
    def double(x):
        x[numba.grid(1)] *= 2

    x = numba.to_device(np.arange(64, dtype="int32"))
    tail = x[32:]
    double[1, 64](x)
    assert pool.stats().live_bytes == x.nbytes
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
