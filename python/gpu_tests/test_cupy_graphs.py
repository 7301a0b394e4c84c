import time
from concurrent.futures import ThreadPoolExecutor

import pytest

MIB = 1 << 20


def reserved_after_emptying(cupy):
    """The driver reports the end of a graph from a thread of its own, a little later."""
    memory, deadline = cupy.get_default_memory_pool(), time.monotonic() + 2
    memory.free_all_blocks()
    while memory.total_bytes() and time.monotonic() < deadline:
        time.sleep(0.01)
        memory.free_all_blocks()
    return memory.total_bytes()


def test_a_graph_keeps_its_memory_until_it_is_destroyed(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.ones(MIB, "float32")
        y = (x + x) * x
        stream.begin_capture()
        y = (x + x) * x
        graph = stream.end_capture()
        for value in 3, 4:
            bystanders = [cupy.zeros_like(x) for _ in range(4)]
            x.fill(value)
            graph.launch(stream)
            assert (y.get() == 2 * value * value).all()
            assert not any(each.get().any() for each in bystanders)
            del bystanders
            cupy.get_default_memory_pool().free_all_blocks()
        del graph
        bystander = cupy.zeros(16 * MIB, "float32")
        assert (y.get() == 32).all()
    del x, y, bystander
    assert reserved_after_emptying(cupy) == 0


def test_a_capture_survives_another_threads_allocations_and_drops(cupy):
    runtime, memory = cupy.cuda.runtime, cupy.get_default_memory_pool()
    sides = [cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null, cupy.cuda.Stream.ptds]
    stream, counter = cupy.cuda.Stream(non_blocking=True), cupy.zeros(4, "int32")
    counter += 1

    def churn():
        # Each request exceeds all that is free, which tempts the pool to a context-wide event.
        for turn, side in enumerate(sides * 2):
            with side:
                array = cupy.empty((8 * MIB) << turn, "uint8")
            del array

    def work(counter):
        counter += 1
        worker.submit(churn).result()
        counter += 1

    def through_the_stream(mode):
        stream.begin_capture(mode)
        work(counter)
        stream.end_capture().launch(stream)

    def through_the_runtime(mode):
        runtime.streamBeginCapture(stream.ptr, mode)
        work(counter)
        graph = runtime.streamEndCapture(stream.ptr)
        executable = runtime.graphInstantiate(graph)
        runtime.graphLaunch(executable, stream.ptr)
        runtime.graphExecDestroy(executable)
        runtime.graphDestroy(graph)

    with ThreadPoolExecutor(1) as worker:
        worker.submit(churn).result()
        for capture in through_the_stream, through_the_runtime:
            for mode in "Relaxed", "ThreadLocal", "Global":
                print(capture.__name__, mode)
                cupy.cuda.Device().synchronize()
                memory.free_all_blocks()
                with stream:
                    counter.fill(0)
                    capture(getattr(runtime, f"streamCaptureMode{mode}"))
                    assert counter.tolist() == [2] * 4


def test_streams_share_memory_again_after_a_capture(cupy):
    memory, once = cupy.get_default_memory_pool(), cupy.cuda.Stream(non_blocking=True)
    with once:
        x = cupy.zeros(256, "float32")
        x + x
        once.begin_capture()
        x + x
        graph = once.end_capture()
        graph.launch()
    for _ in range(40):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            array = cupy.zeros(64 * MIB, "uint8")
        stream.synchronize()
        del array
    assert memory.total_bytes() <= 4 * 64 * MIB
    del x, graph
    assert reserved_after_emptying(cupy) == 0


@pytest.mark.parametrize("warm_up_stream", ["the same", "another"])
def test_a_capture_fits_where_its_warm_up_took_most_of_the_limit(cupy, warm_up_stream):
    def work():
        x = cupy.zeros(128 * MIB, "uint8")
        for _ in range(4):
            x = (x + 1) + (x + 2)
        out[...] = x[-4:]

    cupy.get_default_memory_pool().set_limit(640 * MIB)
    out, stream = cupy.empty(4, "uint8"), cupy.cuda.Stream(non_blocking=True)
    with stream if warm_up_stream == "the same" else cupy.cuda.Stream(non_blocking=True):
        work()
        out.fill(0)
        if warm_up_stream == "another":
            cupy.cuda.get_current_stream().synchronize()
    with stream:
        stream.begin_capture()
        work()
        graph = stream.end_capture()
        graph.launch()
        assert out.tolist() == [45] * 4
