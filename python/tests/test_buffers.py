import array
import copy
import gc

import pytest

import gpupool


def test_the_tour(device):
    data = array.array("f", range(1024))
    with gpupool.Pool(device=device, limit=None) as pool:
        upload, compute = pool.new_stream(), pool.new_stream()
        buf = pool.alloc(1024, dtype="float32", stream=upload)
        buf.upload(data, upload)
        with buf.write(compute) as w:
            assert w.ptr and w.nbytes == 4096 and compute.handle
        ran = []
        compute.enqueue(lambda: ran.append(True))
        fence = compute.fence()
        fence.wait(timeout=5)
        assert fence.done is True and ran
        assert buf.download().tolist() == data.tolist()
        buf.close()
        pool.free_raw(pool.alloc_raw(4096, compute), compute)
        compute.synchronize()
        compute.close()
        pool.trim()
        stats = pool.stats()
        assert (stats.live_bytes, stats.reserved_bytes, stats.pinned_bytes) == (0, 0, 0)


@pytest.mark.parametrize("shape", [5, (2, 3), (), (0, 4), (1 << 18, 2)])
@pytest.mark.parametrize(
    "dtype", ["bool", "int64", "float16", "f4", "complex64", ">i4", [("a", "i4"), ("b", "f4")]]
)
def test_downloads_keep_dtype_and_shape(pool, stream, np, shape, dtype):
    data = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 7
    data = np.asarray(data).astype(dtype)
    buf = pool.alloc(shape, dtype, stream)
    buf.upload(data, stream)
    assert (buf.shape, buf.count, buf.nbytes) == (data.shape, data.size, data.nbytes)
    np.testing.assert_array_equal(np.asarray(buf.download()), data, strict=True)


def test_ranges(pool, stream):
    buf, other = pool.alloc(6, "int32", stream), pool.alloc(6, "int32", stream)
    buf.fill(-1, stream)
    buf.fill_range(9, stream, offset=4, count=2)
    buf.upload(array.array("i", [1, 2]), stream, offset=1)
    other.copy_from(buf, stream)
    other.copy_range(buf, stream, offset=0, source_offset=5, count=1)
    assert other.download().tolist() == [9, 1, 2, -1, 9, 9]
    assert other.download(offset=1, count=2).tolist() == [1, 2]
    assert other.download(offset=3).tolist() == [-1, 9, 9]
    out = array.array("i", [0])
    assert other.download(out, offset=2) is out and out[0] == 2


def test_unfit_data_is_refused(pool, stream):
    buf = pool.alloc(4, "float32", stream)
    buf.fill(1.5, stream)
    for call, message in [
        (lambda: buf.upload(bytes(12), stream), "12 bytes"),
        (lambda: buf.upload(bytes(20), stream), "20 bytes"),
        (lambda: buf.upload(bytes(8), stream, offset=3), None),
        (lambda: buf.upload(memoryview(bytes(32))[::2], stream), "contiguous"),
        (lambda: buf.upload(array.array("i", [0] * 4), stream), "holds float32"),
        (lambda: buf.upload(array.array("d", [0] * 2), stream), "holds float32"),
        (lambda: buf.download(bytes(16)), "read-only"),
        (lambda: buf.download(bytearray(8)), "8 bytes"),
        (lambda: buf.download(count=2**40), "outside"),
        (lambda: buf.download(count=-1), "count is -1"),
        (lambda: buf.fill(1e100, stream), "does not fit"),
        (lambda: buf.copy_from(pool.alloc(3, "float32"), stream), None),
        (lambda: pool.alloc(1, "float33"), "dtype"),
        (lambda: pool.alloc(1, object), "dtype"),
        (lambda: pool.alloc(1, memory="shared"), "'pinned'"),
    ]:
        with pytest.raises(gpupool.InvalidArgumentError, match=message):
            call()
    with pytest.raises(TypeError, match="data must be a bytes-like object"):
        buf.upload([1.0] * 4, stream)
    with pytest.raises(TypeError, match="stream must be a gpupool object"):
        buf.read(stream.handle)
    assert buf.download().tolist() == [1.5] * 4


@pytest.mark.parametrize("size", [2**64 - 4, 2**64 + 4, 2**70, 2**63 - 1, -1, -(2**64) + 4])
def test_sizes_that_overflow(pool, stream, size):
    with pool.stage(stream) as tx, pool.scope(stream) as scope, pool.arena(1 << 20) as arena:
        live = pool.stats().live_bytes
        for call in [
            lambda: pool.alloc_raw(size, stream),
            lambda: pool.alloc_raw_batch([256, size], stream),
            lambda: pool.alloc(size, "float32"),
            lambda: pool.alloc((size, size)),
            lambda: pool.alloc_partitioned(size, [range(1)], "float64"),
            lambda: pool.arena(size),
            lambda: tx.alloc(size),
            lambda: scope.alloc(size, "int16"),
            lambda: arena.alloc(size, "int16"),
            lambda: arena.resize(size, stream),
        ]:
            with pytest.raises((gpupool.InvalidArgumentError, gpupool.OutOfMemoryError)):
                call()
        assert pool.stats().live_bytes == live


def test_garbage_is_collected_before_running_out(device):
    with gpupool.Pool(device, limit=64 << 20) as pool:
        gc.disable()
        try:
            cycle = [pool.alloc(48 << 20)]
            cycle.append(cycle)
            del cycle
            kept = pool.alloc(48 << 20)
        finally:
            gc.enable()
        with pytest.raises(MemoryError) as raised:
            pool.alloc(kept.nbytes)
        assert isinstance(raised.value, gpupool.OutOfMemoryError)


@pytest.mark.parametrize("call", ["alloc", "alloc_raw"])
def test_garbage_is_not_collected_for_a_request_that_can_never_fit(device, monkeypatch, call):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(True))
    with gpupool.Pool(device, limit=64 << 20) as pool, pool.alloc(48 << 20):
        for size, expected in (65 << 20, 0), (48 << 20, 1):
            with pytest.raises(gpupool.OutOfMemoryError, match=f"{size} bytes"):
                getattr(pool, call)(size, stream=pool.new_stream())
            assert len(collections) == expected


def test_a_pressure_handler_may_free(device):
    with gpupool.Pool(device, limit=64 << 20) as pool:
        cache, asked = pool.alloc(48 << 20), []
        with pool.on_pressure(lambda nbytes: (asked.append(nbytes), cache.close())):
            pool.alloc(48 << 20)
        assert asked


def test_a_buffer_keeps_its_pool(device):
    buf = gpupool.Pool(device).alloc(3)
    gc.collect()
    with buf.info().pool as pool:
        pool.trim()  # carries out whatever has been discarded
        buf.upload(b"abc", pool.new_stream())
        assert bytes(buf.download()) == b"abc"


def test_the_default_pool_survives_its_wrappers(device):
    buf = gpupool.default_pool(device).alloc(1)
    gpupool.default_pool(device).trim()
    assert buf.info().pool == gpupool.default_pool(device)


def test_a_closed_buffer(pool, stream):
    buf = pool.alloc((2, 3), "int16", memory="pinned")
    assert repr(buf) == "<gpupool.Buffer int16[2, 3] in pinned memory>"
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(buf)
    buf.close()
    buf.close()
    assert repr(buf) == "<gpupool.Buffer (no longer usable)>"
    with pytest.raises(gpupool.InvalidHandleError):
        buf.read(stream)


def test_partitions(pool, stream):
    buf = pool.alloc(6, "int16", stream)
    buf.upload(array.array("h", range(6)), stream)
    low, high = buf.partition([range(2), range(3, 6)])
    del buf
    assert (low.download().tolist(), high.download().tolist()) == ([0, 1], [3, 4, 5])
    assert low.shares_allocation(high)

    with pool.alloc_partitioned(4, [range(1), range(1, 4)], "int32", memory="pinned") as whole:
        for i, part in enumerate(whole):
            part.fill(i, stream)
        with whole.read_blocking() as guard:
            assert guard.host.tolist() == [0, 1, 1, 1]
        assert (len(whole), whole[-1].shape) == (2, (3,))
        assert whole[::-1] == [whole[1], whole[0]] and whole[2:] == []
        with pytest.raises(IndexError, match="no part 2"):
            whole[2]


def test_a_recording_takes_any_path(pool, tmp_path):
    pool.start_recording(tmp_path / "trace.csv")
    pool.stop_recording()
    assert (tmp_path / "trace.csv").exists()


def test_scopes(pool, stream):
    with pytest.raises(KeyError), pool.scope(stream) as scope:
        temporary = scope.alloc((2, 2), "float64")
        temporary.fill(0.5, stream)
        assert temporary.download().tolist() == [[0.5, 0.5]] * 2
        raise KeyError
    assert pool.stats().live_bytes == 0


def test_arenas(pool, stream):
    with pool.arena(nbytes=1 << 20) as arena:
        hole, kept = arena.alloc(1 << 19), arena.alloc(4, "int32")
        kept.fill(7, stream)
        hole.close()
        arena.defrag(stream)
        arena.resize(1 << 12, stream)
        assert arena.get(kept.info().id).download().tolist() == [7] * 4
