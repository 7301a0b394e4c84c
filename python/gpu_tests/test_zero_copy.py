import gc
import time
from pathlib import Path

import numpy as np
import pytest

import gpupool

VALUES = np.arange(24, dtype="float32").reshape(2, 3, 4)

# For each framework: how it takes an export, and an array's address and contents.
CONSUMERS = {
    "torch": (
        [lambda t, x: t.from_dlpack(x), lambda t, x: t.as_tensor(x.cuda_array(), device="cuda")],
        lambda array: (array.data_ptr(), array.cpu().numpy()),
    ),
    "cupy": (
        [lambda cp, x: cp.from_dlpack(x), lambda cp, x: cp.asarray(x.cuda_array())],
        lambda array: (array.data.ptr, array.get()),
    ),
    "numba": (
        [lambda cuda, x: cuda.as_cuda_array(x.cuda_array())],
        lambda array: (array.__cuda_array_interface__["data"][0], array.copy_to_host()),
    ),
    "jax": (
        [lambda jax, x: jax.numpy.from_dlpack(x)],
        lambda array: (array.unsafe_buffer_pointer(), np.array(array)),
    ),
}


def is_guarded(buffer):
    try:
        buffer.write_blocking().release()
    except gpupool.ConflictError:
        return True
    return False


def comes_free(buffer):
    """JAX lets go of memory on a thread of its own, once its work on that is over."""
    deadline = time.monotonic() + 10
    while is_guarded(buffer) and time.monotonic() < deadline:
        gc.collect()
    return not is_guarded(buffer)


@pytest.mark.parametrize("name", CONSUMERS)
def test_an_array_is_the_buffer_and_holds_its_guard(request, name):
    framework, (ways, inspect) = request.getfixturevalue(name), CONSUMERS[name]
    pool = request.getfixturevalue("pool")
    stream = pool.new_stream()
    buffer = pool.alloc(VALUES.shape, "float32", stream)
    for convert in ways:
        buffer.upload(VALUES, stream)
        with buffer.write(stream) as guard:
            address, array = guard.ptr, convert(framework, guard)
        for _ in range(2):
            assert inspect(array)[0] == address
            np.testing.assert_array_equal(inspect(array)[1], VALUES)
            assert is_guarded(buffer)
            del array
            assert comes_free(buffer)
            array = convert(framework, buffer)
        del array
        assert comes_free(buffer)


def test_the_interface_of_a_guard_or_buffer_lasts_as_long_as_it_does(cupy, pool):
    buffer, stream = pool.alloc(4, "int32"), pool.new_stream()
    buffer.fill(5, stream)
    guard = buffer.read(stream)
    interface = guard.__cuda_array_interface__
    assert (interface["data"], interface["stream"]) == ((guard.ptr, True), stream.handle)
    array = cupy.asarray(guard)
    guard.release()
    del guard
    assert (array.tolist(), is_guarded(buffer)) == ([5] * 4, True)
    del array
    array = cupy.asarray(buffer)
    del buffer
    assert (array.tolist(), pool.stats().live_bytes) == ([5] * 4, 16)
    del array
    assert pool.stats().live_bytes == 0
    assert pool.alloc(0).__cuda_array_interface__["data"][0] == 0


def test_a_consumer_follows_the_write_and_the_next_write_follows_it(torch, pool, stalls):
    writer, consumer = pool.new_stream(), torch.cuda.Stream()
    buffer = pool.alloc(1 << 20, "int32")
    for value, stall in enumerate(stalls, 1):
        with stall(writer.handle) as stalled:
            buffer.fill(value, writer)
            with torch.cuda.stream(consumer):
                copied = torch.from_dlpack(buffer.read(writer)) + 0
            assert not (stalled and consumer.query())
            buffer.fill(-1, pool.new_stream())
        torch.cuda.synchronize()
        assert (copied == value).all()


def test_a_tensor_saved_for_backward_cannot_be_overwritten(torch, pool):
    copy = pool.new_stream()
    compute = pool.wrap_stream(torch.cuda.current_stream())
    weight = torch.ones(VALUES.shape, device="cuda", requires_grad=True)
    buffer = pool.alloc(VALUES.shape, "float32", copy)
    buffer.upload(VALUES, copy)
    with buffer.read(compute) as guard:
        loss = (torch.from_dlpack(guard) * weight).sum()
    with pytest.raises(gpupool.ConflictError):
        buffer.fill(0, copy)
    loss.backward()
    buffer.fill(0, copy)
    np.testing.assert_array_equal(weight.grad.cpu(), VALUES)


def test_wrap_follows_torchs_writes(torch, pool, stalls):
    side, stream = torch.cuda.Stream(), pool.new_stream()
    out = pool.alloc((2, 512), "bfloat16")
    for value, stall in enumerate(stalls, 1):
        with stall(side.cuda_stream), torch.cuda.stream(side):
            tensor = torch.full((2, 512), value, dtype=torch.bfloat16, device="cuda")
            buffer = pool.wrap(tensor)
            out.copy_from(buffer, stream)
        assert (buffer.shape, buffer.dtype) == ((2, 512), "bfloat16")
        assert (torch.from_dlpack(out) == value).all()
    pinned = torch.zeros(4).pin_memory()
    with pool.wrap(pinned) as buffer:
        buffer.fill(2, stream)
        buffer.synchronize()
    assert pinned.tolist() == [2] * 4
    with pytest.raises(gpupool.InvalidArgumentError, match="in host memory"):
        pool.wrap(torch.zeros(4))


@pytest.mark.parametrize("name", ["cupy", "numba", "jax"])
def test_wrap_takes_an_array(request, name):
    framework = request.getfixturevalue(name)
    make = {"cupy": "asarray", "numba": "to_device", "jax": "device_put"}[name]
    array = getattr(framework, make)(VALUES)
    pool = request.getfixturevalue("pool")
    for stream in None, pool.new_stream():
        with pool.wrap(array, stream=stream) as buffer, buffer.read_blocking() as guard:
            assert guard.ptr == CONSUMERS[name][1](array)[0]
            np.testing.assert_array_equal(buffer.download(), VALUES)


def test_streams_cross_both_ways(torch, cupy, numba, pool):
    for foreign in torch.cuda.Stream(), cupy.cuda.Stream(), numba.stream():
        with pool.wrap_stream(foreign) as wrapped:
            assert wrapped.__cuda_stream__() == (0, int(foreign.__cuda_stream__()[1]))

    stream, buffer = pool.new_stream(), pool.alloc(1024, "float32")
    buffer.fill(1, stream)
    with cupy.cuda.Stream.from_external(stream), buffer.write(stream) as guard:
        cupy.from_dlpack(guard)[:] += cupy.ones(1024, "float32")
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)), buffer.write(stream) as guard:
        torch.from_dlpack(guard).mul_(torch.full((1024,), 3.0, device="cuda"))
    assert set(buffer.download().tolist()) == {6}


def test_the_prefetching_example(python):
    example = Path(__file__).parents[2] / "examples/prefetch/prefetch.py"
    assert "the same weights" in python("-m", "gpupool", "run", example)
