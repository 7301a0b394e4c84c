"""A green context's streams report a context of their own, yet share the primary one's memory."""

import ctypes

import pytest

from gpu_tests import libcuda, races
from gpu_tests.differential.program import OWN
from gpu_tests.races import INTACT, LARGE_WORDS


def new_green_stream():
    driver = pytest.importorskip("cuda.bindings.driver")

    def checked(status, *results):
        assert status == driver.CUresult.CUDA_SUCCESS
        return results[0]

    device = checked(*driver.cuDeviceGet(0))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    multiprocessors = checked(*driver.cuDeviceGetDevResource(device, kind))
    groups = checked(*driver.cuDevSmResourceSplitByCount(1, multiprocessors, 0, 16))
    description = checked(*driver.cuDevResourceGenerateDesc(groups[:1], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked(*driver.cuGreenCtxCreate(description, device, int(flags)))
    non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    return int(checked(*driver.cuGreenCtxStreamCreate(context, non_blocking, 0)))


def test_frameworks_allocate_use_and_drop_on_a_green_stream(player, stalls):
    green = player.external_stream(new_green_stream())
    plain, other = player.streams[OWN[0]], player.streams[OWN[1]]
    drop = races.drop_under(player, green)

    def record_and_drop(held):
        held[0].record_stream(green)
        drop(held)

    cases = {
        "the owner and reader": (green, green, other, drop),
        "the owner": (green, plain, other, drop),
        "the reader": (plain, green, other, drop),
        "the thief": (plain, other, green, drop),
    }
    if hasattr(player.full(1, 0), "record_stream"):
        cases["recorded"] = plain, green, plain, record_and_drop
    for stall in stalls:
        for role, case in cases.items():
            assert races.late_read(player, stall, LARGE_WORDS, *case) == INTACT, role
    assert player.left_behind() == (0, 0)


def test_guards_order_a_green_stream_and_a_plain_one(pool, stalls):
    context = ctypes.c_void_p()
    plain = pool.new_stream()
    libcuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    libcuda.call("cuCtxSetCurrent", context)
    green = pool.wrap_stream(new_green_stream())
    for stall in stalls:
        for slow, fast in (green, plain), (plain, green):
            with (
                pool.alloc(1024, "int32", stream=slow) as source,
                pool.alloc(1024, "int32") as copy,
            ):
                source.fill(1, fast)
                source.synchronize()
                with stall(slow.handle):
                    with source.write(slow) as guard:
                        ptr, count = ctypes.c_uint64(guard.ptr), ctypes.c_size_t(source.count)
                        libcuda.call(
                            "cuMemsetD32Async", ptr, 2, count, ctypes.c_void_p(slow.handle)
                        )
                    copy.copy_from(source, fast)
                    pool.free_raw(pool.alloc_raw(4096, slow), slow)
                    libcuda.let_run(fast.handle)
                assert copy.download().tolist() == [2] * 1024
    pool.trim()
    assert (pool.stats().live_bytes, pool.stats().reserved_bytes) == (0, 0)
