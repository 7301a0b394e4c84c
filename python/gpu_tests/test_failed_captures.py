import contextlib
import ctypes

import pytest

import gpupool
from gpu_tests import libcuda, races
from gpu_tests.differential.program import OWN
from gpu_tests.races import INTACT, LARGE_WORDS

MIB = 1 << 20


def test_a_failed_capture_loses_no_block_and_eager_work_goes_on(player, stalls, pool):
    capturing, *others = (player.streams[name] for name in OWN)
    with player.current(capturing):
        held = [player.full(words, 1) for words in (1, LARGE_WORDS)]
        player.begin_capture(capturing, "failing")
        held.append(player.full(LARGE_WORDS, 2))
        libcuda.invalidate_capture(player.handle(capturing))
        held.clear()
        with pytest.raises(RuntimeError, match="previous error during capture"):
            player.end_capture(capturing, "failing")
    player.graphs.clear()
    libcuda.synchronize()
    # These are the pool's figures, since PyTorch 2.11 never releases the failed graph's own pool.
    player.left_behind()
    assert (pool.stats().live_bytes, pool.stats().reserved_bytes) == (0, 0)

    for stream in [capturing, *others] * 3:
        with player.current(stream):
            player.full(16 * LARGE_WORDS, 3)
        libcuda.synchronize()
    assert pool.stats().reserved_bytes <= 3 * 256 * MIB, "streams no longer share memory"
    drop = races.drop_under(player, capturing)
    for stall in stalls:
        assert races.late_read(player, stall, LARGE_WORDS, capturing, *others[:2], drop) == INTACT
    player.empty_cache()
    assert (pool.stats().live_bytes, pool.stats().reserved_bytes) == (0, 0)


def test_the_pool_takes_a_block_back_on_a_stream_whose_capture_has_failed(pool):
    context, graph, relaxed_mode = ctypes.c_void_p(), ctypes.c_void_p(), 2
    libcuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    libcuda.call("cuCtxSetCurrent", context)
    for lasting in False, True:
        handle = ctypes.c_void_p(libcuda.new_stream())
        stream = pool.wrap_stream(handle.value, lasting=lasting)
        blocks = [pool.alloc_raw(nbytes, stream) for nbytes in (256, 16 * MIB)]
        libcuda.call("cuStreamBeginCapture_v2", handle, relaxed_mode)
        libcuda.invalidate_capture(handle.value)
        for block in blocks:
            with contextlib.suppress(gpupool.Error):  # It may report the failed capture.
                pool.free_raw(block, stream)
        with pytest.raises(RuntimeError, match="CUDA error 901"):
            libcuda.call("cuStreamEndCapture", handle, ctypes.byref(graph))
        pool.trim()
        assert (pool.stats().live_bytes, pool.stats().reserved_bytes) == (0, 0), f"{lasting=}"
