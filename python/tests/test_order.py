import array
import asyncio
import gc
import sys
import threading
import weakref

import pytest

import gpupool

SCALE = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry scale(.param .u64 x, .param .u64 y, .param .f32 by, .param .u32 n) {
  .reg .pred %outside;
  .reg .u32 %i, %n;
  .reg .u64 %from, %to;
  .reg .f32 %value, %by;
  mov.u32 %i, %tid.x;
  ld.param.u32 %n, [n];
  setp.ge.u32 %outside, %i, %n;
  @%outside ret;
  ld.param.u64 %from, [x];
  ld.param.u64 %to, [y];
  ld.param.f32 %by, [by];
  mad.wide.u32 %from, %i, 4, %from;
  mad.wide.u32 %to, %i, 4, %to;
  ld.f32 %value, [%from];
  mul.f32 %value, %value, %by;
  st.f32 [%to], %value;
  ret;
}
"""


def test_a_read_waits_for_the_write(pool, stream, stalled):
    source, target, reader = pool.alloc(4), pool.alloc(4), pool.new_stream()
    with stalled(stream):
        source.fill(5, stream)
        target.copy_from(source, reader)
        fence = reader.fence()
        with pytest.raises(TimeoutError):
            fence.wait(timeout=0.02)
        with pytest.raises(gpupool.TimeoutError):
            fence.wait(timeout=-1)
        assert repr(fence) == "<gpupool.Fence pending>"
    assert target.download().tolist() == [5] * 4


def test_guarding_several(pool, stream):
    x, y = pool.alloc(4), pool.alloc(4)
    with x.read(stream) as alone:
        address = alone.ptr
    with stream.guard(gpupool.read(x), gpupool.write(y)) as guard:
        assert len(guard.ptrs) == 2 and guard.ptrs[0] == address
        with pytest.raises(gpupool.ConflictError):
            y.read(stream)
    assert guard.ptrs == ()
    with pytest.raises(TypeError, match=r"gpupool\.read"):
        stream.guard(x)


def test_awaiting_a_fence(stream, stalled):
    async def main():
        with stalled(stream):
            waiter = asyncio.ensure_future(stream.fence())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream.fence(), 0.02)
            assert not waiter.done()
        await asyncio.wait_for(waiter, 30)

    asyncio.run(main())


@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_a_host_view_ends_with_its_guard(pool, np, dtype):
    buf = pool.alloc((2, 2), dtype, memory="pinned")
    with buf.write_blocking() as guard:
        view = guard.host
        np.asarray(view)[:] = [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="released"):
        bytes(view)

    guard = buf.read_blocking()
    values = np.asarray(guard.host)
    with pytest.raises(BufferError, match="delete that first"):
        guard.release()
    buf.close()
    del guard
    pool.trim()
    assert values.tolist() == [[1, 2], [3, 4]] and not values.flags.writeable


def test_device_memory_has_no_host_view(pool):
    with pool.alloc(4).read_blocking() as guard, pytest.raises(gpupool.Error):
        _ = guard.host


def test_staging(pool, stream):
    target = pool.alloc(3, "int32", stream)
    with pool.stage(stream) as tx:
        host, ptr = tx.alloc(2, "int32")
        host[0], host[1] = 1, 2
        last = tx.put(array.array("i", [3]))
        tx.flush()
        target.copy_range(pool.wrap(ptr, 2, "int32", stream), stream, 0, 0, 2)
        target.copy_range(pool.wrap(last, 1, "int32", stream), stream, 2, 0, 1)
    assert target.download().tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="released"):
        host[0] = 0


def test_wrap_keeps_the_owner_until_its_work_is_done(pool, stream, stalled):
    class Owner:
        ptr = pool.alloc_raw(256, stream)

    owner, gone = Owner(), threading.Event()
    weakref.finalize(owner, gone.set)
    buf = pool.wrap(owner.ptr, 256, stream=stream, owner=owner)
    del owner
    with stalled(stream):
        buf.fill(0, stream)
        buf.close()
        gc.collect()
        assert not gone.wait(0.02)
    assert gone.wait(30)


def test_an_exception_in_a_host_function_is_reported(stream, monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_value))
    stream.enqueue(lambda: 1 / 0)
    stream.enqueue(stream.synchronize)
    stream.synchronize()
    assert isinstance(reported[0], ZeroDivisionError)
    assert "inside a host function" in str(reported[1])


def test_host_functions_drop_buffers_while_threads_wait(pool):
    def work():
        stream = pool.new_stream()
        for i in range(50):
            held = [pool.alloc(4096, stream=stream)]
            held[0].fill(i, stream)
            stream.enqueue(held.clear if i % 2 else held[0].close)
            del held
            stream.fence().wait(timeout=30)
        finished.append(True)

    finished = []
    threads = [threading.Thread(target=work, daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(40)
    assert len(finished) == 4
    pool.trim()
    assert pool.stats().live_bytes == 0


def test_launch(gpu, pool, stream):
    x, y, compute = pool.alloc(4, "float32"), pool.alloc(4, "float32"), pool.new_stream()
    kernel = pool.load_module(SCALE).kernel("scale")
    x.upload(array.array("f", [1, 2, 3, 4]), stream)
    y.fill(0, stream)
    kernel.launch(compute, 1, (32, 1), gpupool.read(x), gpupool.write(y), 0.5, 3)
    assert y.download().tolist() == [0.5, 1, 1.5, 0]
    with pytest.raises(TypeError, match="not Buffer"):
        kernel.launch(compute, 1, 32, x, y, 0.5, 3)


def test_foreign_streams(gpu, device, pool):
    with gpupool.Pool(device) as other, other.new_stream() as foreign:
        assert foreign.__cuda_stream__() == (0, foreign.handle)
        for given in foreign, foreign.handle:
            with pool.wrap_stream(given) as stream, pool.alloc(2, stream=stream) as buf:
                assert stream.handle == foreign.handle
                buf.fill(3, stream)
                assert buf.download().tolist() == [3, 3]


def test_what_needs_cuda_refuses_a_host_pool():
    with gpupool.Pool("host") as pool:
        with pytest.raises(gpupool.UnsupportedError):
            pool.load_module(SCALE)
        with pytest.raises(gpupool.UnsupportedError):
            pool.wrap_stream(pool.new_stream())
