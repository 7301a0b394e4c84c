"""Zero-copy exports and imports, with NumPy as the other library."""

import ctypes
import gc
import threading
import weakref

import pytest

import gpupool


class Legacy:
    """Passes an export on as a producer from before DLPack 1.0 would."""

    def __init__(self, source):
        self.source = source
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__(stream=stream)


@pytest.fixture
def host_pool():
    with gpupool.Pool("host") as pool:
        yield pool


@pytest.fixture(params=["pinned", "host"])
def visible(request, pool, host_pool):
    """A pool, and the kind of its memory that the host can reach."""
    return (pool, "pinned") if request.param == "pinned" else (host_pool, "device")


@pytest.fixture
def buffer(visible):
    pool, memory = visible
    buffer = pool.alloc((2, 3), "int32", memory=memory)
    buffer.fill(7, pool.new_stream())
    return buffer


def is_guarded(buffer):
    try:
        buffer.write_blocking().release()
    except gpupool.ConflictError:
        return True
    return False


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
def test_an_array_is_the_buffers_own_memory(visible, np, shape, dtype):
    pool, memory = visible
    buffer = pool.alloc(shape, dtype, memory=memory)
    values = np.arange(buffer.count).reshape(shape).astype(dtype)
    array = np.from_dlpack(buffer)
    assert (array.shape, array.dtype, array.flags.c_contiguous) == (shape, dtype, True)
    array[...] = values
    del array
    assert bytes(buffer.download()) == values.tobytes()


@pytest.mark.parametrize("producer", [lambda guard: guard, Legacy], ids=["versioned", "legacy"])
def test_an_array_holds_its_guard(buffer, np, producer):
    with buffer.read_blocking() as guard:
        row = np.from_dlpack(producer(guard))[1]
    assert row.tolist() == [7, 7, 7]
    assert is_guarded(buffer)
    buffer.read_blocking().release()
    del row
    assert not is_guarded(buffer)


def test_only_a_write_gives_a_writable_array(buffer, np):
    assert not np.from_dlpack(buffer.read_blocking()).flags.writeable
    assert np.from_dlpack(buffer.write_blocking()).flags.writeable


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0), (2, 0)])
def test_a_capsule_that_nobody_takes_ends_its_export(buffer, max_version):
    capsule = buffer.__dlpack__(max_version=max_version)
    assert ("versioned" in repr(capsule)) == (max_version in [(1, 0), (2, 0)])
    assert is_guarded(buffer)
    del capsule
    assert not is_guarded(buffer)


def test_an_export_waits_for_the_last_write(visible, buffer, np, stalled):
    stream, seen = visible[0].new_stream(), []
    reader = threading.Thread(target=lambda: seen.append(np.from_dlpack(buffer).sum()))
    with stalled(stream):
        buffer.fill(1, stream)
        reader.start()
    reader.join()
    assert seen == [6]


def test_an_array_outlives_its_buffer_and_pool(visible, buffer, np):
    array = np.from_dlpack(buffer.into_read_blocking())
    visible[0].close()
    assert array.sum() == 42


def test_memory_is_freed_after_the_last_array(host_pool, np):
    buffer = host_pool.alloc(1 << 20)
    array = np.from_dlpack(buffer)
    buffer.close()
    assert host_pool.stats().live_bytes == 1 << 20
    del array
    assert host_pool.stats().live_bytes == 0


def test_the_whole_of_a_partitioned_buffer_is_one_array(host_pool, np):
    whole = host_pool.alloc_partitioned((2, 2), [range(2), range(2, 4)], "int16")
    np.from_dlpack(whole.write_blocking())[:] = [[1, 2], [3, 4]]
    assert np.from_dlpack(whole[1]).tolist() == [3, 4]


def test_the_deleter_needs_no_gil(buffer):
    capsule = buffer.__dlpack__(max_version=(1, 0))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
    managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    rename(("PyCapsule_SetName", ctypes.pythonapi))(capsule, None)
    deleter = ctypes.c_void_p.from_address(managed + 16)

    # Calls through PyDLL keep the GIL, so a deleter that wanted it would never return.
    libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, deleter, ctypes.c_void_p(managed))
    libc.pthread_join(thread, None)
    assert not is_guarded(buffer)


def test_arrays_may_live_to_the_end_and_into_a_child(python, np):
    python("""
        import os, numpy
        pool = gpupool.Pool(DEVICE)
        kept = [numpy.from_dlpack(pool.alloc(8, memory="pinned")) for _ in range(2)]
        untaken = pool.alloc(8, memory="pinned").__dlpack__()
        if os.fork() == 0:
            del kept, untaken
            os._exit(0)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"copy": True}, BufferError, "without copying"),
        ({"dl_device": (2, 0)}, BufferError, "DLPack device"),
        ({"stream": 1}, gpupool.InvalidArgumentError, "None for host memory"),
    ],
)
def test_a_refused_export_takes_no_guard(buffer, arguments, error, words):
    with pytest.raises(error, match=words):
        buffer.__dlpack__(**arguments)
    assert not is_guarded(buffer)


def test_what_cannot_be_exported(host_pool, np):
    buffer, stream = host_pool.alloc(4), host_pool.new_stream()
    with buffer.read(stream) as guard, pytest.raises(BufferError, match="read_blocking"):
        np.from_dlpack(guard)
    with pytest.raises(gpupool.InvalidHandleError):
        np.from_dlpack(guard)
    with stream.guard(gpupool.read(buffer)) as guard, pytest.raises(BufferError, match="one array"):
        np.from_dlpack(guard)
    with pytest.raises(BufferError, match="no type"):
        np.from_dlpack(host_pool.alloc(4, [("x", "f4"), ("y", "f4")]))
    assert not hasattr(buffer, "__cuda_array_interface__")
    assert not is_guarded(buffer)


def test_bfloat16_rounds_to_even_and_downloads_as_bits(pool, stream):
    buffer = pool.alloc(1, "bfloat16")
    for value, bits in (1.0, 0x3F80), (1 + 2**-8, 0x3F80), (1 + 3 * 2**-8, 0x3F82), (-2.0, 0xC000):
        buffer.fill(value, stream)
        assert buffer.download().tolist() == [bits]


@pytest.mark.parametrize("producer", [lambda array: array, Legacy], ids=["versioned", "legacy"])
def test_wrap_guards_an_array_in_place(host_pool, np, producer):
    array = np.zeros((3, 4), "float32")
    buffer = host_pool.wrap(producer(array[1:]))
    assert (buffer.shape, buffer.dtype) == ((2, 4), "float32")
    buffer.fill(1.5, host_pool.new_stream())
    buffer.synchronize()
    assert array.sum(axis=1).tolist() == [0, 6, 6]


def test_wrap_keeps_the_array_until_its_work_is_done(host_pool, np, stalled):
    array, stream, dropped = np.zeros(1024), host_pool.new_stream(), threading.Event()
    weakref.finalize(array, dropped.set)
    with stalled(stream):
        with host_pool.wrap(array) as buffer:
            buffer.fill(1.0, stream)
        del array, buffer
        gc.collect()
        assert not dropped.is_set()
    assert dropped.wait(30)


def test_what_cannot_be_wrapped(host_pool, np):
    array = np.zeros((4, 4))
    with pytest.raises(gpupool.InvalidArgumentError, match="contiguous"):
        host_pool.wrap(array.T)
    with pytest.raises(TypeError, match="by name"):
        host_pool.wrap(array, host_pool.new_stream())
    with pytest.raises(TypeError, match="an address with a shape"):
        host_pool.wrap(array.ctypes.data)
    array.flags.writeable = False
    with pytest.raises(gpupool.InvalidArgumentError, match="read-only"):
        host_pool.wrap(array)
