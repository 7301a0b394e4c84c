"""The blocks behind CuPy's and Numba's arrays, which need neither library to be freed."""

import threading
from concurrent.futures import ThreadPoolExecutor

from gpupool._blocks import Block, free_deferred


def test_a_thread_that_never_allocated_frees_at_once(pool, stream):
    blocks = [Block(pool, 4096, stream)]
    with ThreadPoolExecutor(1) as consumer:
        consumer.submit(blocks.clear).result()
    assert pool.stats().live_bytes == 0


def test_a_host_function_leaves_its_free_to_another_thread(pool, stream):
    blocks = [Block(pool, 4096, stream)]
    stream.enqueue(lambda: (threading.current_thread(), blocks.clear()))
    stream.synchronize()
    assert (blocks, pool.stats().live_bytes) == ([], 4096)
    free_deferred()
    assert pool.stats().live_bytes == 0


def test_a_cupy_array_may_be_collected_after_its_stream(python):
    python("""
        import gc, sys
        from unittest.mock import Mock
        for name in "cupy", "cupy.cuda", "cupy.cuda.runtime":
            sys.modules[name] = Mock(**{"cuda.MemoryPool": object})
        from gpupool._cupy_pool import _StreamBlock

        class CupyStream:
            def __del__(self):
                stream.close()

        pool = gpupool.Pool(DEVICE)
        stream = pool.new_stream()
        gc.disable()
        origin = CupyStream()
        block = _StreamBlock(pool, 4096, stream)
        block.device, block.origin, origin.cycle = 0, origin, block
        del block, origin
        gc.collect()
        assert pool.stats().live_bytes == 0
    """)
