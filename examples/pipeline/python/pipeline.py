"""Uploads on one stream and computes on another, with nothing but guards between them.

The upload is held up, so that a control without the guards computes from stale input.

Usage: pipeline.py DEVICE PTX
"""

import ctypes
import sys
import threading
from array import array
from collections.abc import Callable
from pathlib import Path

import gpupool

COUNT = 1 << 16
BLOCK_SIZE = 256
MAX_STALL_S = 10  # turns a deadlock into a failed check


class Pipeline:
    def __init__(self, pool: gpupool.Pool, ptx: Path) -> None:
        self.copy, self.compute = pool.new_stream(), pool.new_stream()
        self.input = pool.alloc(COUNT, dtype="uint32", stream=self.copy)
        self.output = pool.alloc(COUNT, dtype="uint32", stream=self.compute)
        self.kernel: gpupool.Kernel | None = None
        if pool.info().driver == "cuda":
            self.kernel = pool.load_module(ptx.read_bytes()).kernel("transform")

    def run(self, compute: Callable[[], None]) -> int:
        """Queues an upload behind a stall, computes, ends the stall, and counts wrong results."""
        self.input.upload(array("I", [0] * COUNT), self.copy)
        self.copy.synchronize()
        values = array("I", range(1, COUNT + 1))

        resume = threading.Event()

        def stall() -> None:
            resume.wait(MAX_STALL_S)

        self.copy.enqueue(stall)
        self.input.upload(values, self.copy)  # staged in pinned memory, so this returns at once
        compute()
        resume.set()

        results = self.output.download()
        return sum(got != 3 * value + 1 for value, got in zip(values, results, strict=True))

    def with_guards(self) -> None:
        """Says what the kernel reads and writes, and so the kernel follows the upload."""
        with self.input.read(self.compute) as source, self.output.write(self.compute) as target:
            self.launch(source.ptr, target.ptr)

    def without_guards(self) -> Callable[[], None]:
        """Makes the classic mistake: keeps addresses, and uses them with no order."""
        with self.input.write_blocking() as source, self.output.write_blocking() as target:
            addresses = source.ptr, target.ptr

        def compute() -> None:
            self.launch(*addresses)
            self.compute.synchronize()

        return compute

    def launch(self, source: int, target: int) -> None:
        if self.kernel is not None:
            self.kernel.launch(self.compute, COUNT // BLOCK_SIZE, BLOCK_SIZE, source, target, COUNT)
        else:
            self.compute.enqueue(lambda: transform_on_host(source, target))


def transform_on_host(source: int, target: int) -> None:
    """Stands in for the kernel on the host driver, whose device memory is the process's own."""
    values = ctypes.c_uint32 * COUNT
    values.from_address(target)[:] = [3 * value + 1 for value in values.from_address(source)]


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: pipeline.py DEVICE PTX")
    with gpupool.Pool(sys.argv[1]) as pool:
        device = pool.info().device
        pipeline = Pipeline(pool, Path(sys.argv[2]))
        guarded = pipeline.run(pipeline.with_guards)
        unguarded = pipeline.run(pipeline.without_guards())
    outcome = f"{guarded} of {COUNT} values wrong with guards, {unguarded} without"
    print(f"Python  on {device}: {outcome}")
    if (guarded, unguarded) != (0, COUNT):
        sys.exit("pipeline: expected none wrong with guards, and all without")


if __name__ == "__main__":
    main()
