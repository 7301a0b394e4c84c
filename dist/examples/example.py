"""Uploads on one stream and copies on another, with no wait between them."""

from array import array

import gpupool

with gpupool.Pool() as pool:
    first, second = pool.new_stream(), pool.new_stream()
    x, y = pool.alloc(4, "int32", first), pool.alloc(4, "int32", second)
    x.upload(array("i", [1, 2, 3, 4]), first)
    y.copy_from(x, second)
    print(*y.download().tolist(), "on", pool.info().device)
