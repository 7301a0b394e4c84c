"""Times gpupool from Python beside its peers, and prints a line of JSON for each figure."""

import importlib.util
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import gpupool

KIB, MIB = 1 << 10, 1 << 20
REPEATS = 9
Step = Callable[[], object]


def report(row: str, subject: str, unit: str, values: list[float]) -> None:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    print(
        json.dumps({"row": row, "interface": "Python", "subject": subject, "unit": unit, **figures})
    )


def measure(steps: int, step: Step, settle: Step) -> list[float]:
    """Returns the nanoseconds per step of each repeat, after one to warm up."""
    times = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter_ns()
        for _ in range(steps):
            step()
        times.append((time.perf_counter_ns() - start) / steps)
        settle()
    return times[1:]


class Ours:
    def __init__(self, pool: gpupool.Pool) -> None:
        self.pool = pool
        self.streams = [pool.new_stream(), pool.new_stream()]
        self.handles = [stream.handle for stream in self.streams]  # as whoever launches work has

    def settle(self) -> None:
        for stream in self.streams:
            stream.synchronize()

    def time(self, row: str, steps: int, step: Step) -> None:
        report(row, "gpupool", "ns", measure(steps, step, self.settle))

    def single(self) -> None:
        pool, stream, turns = self.pool, self.streams[0], itertools.cycle(self.streams)
        small, data = pool.alloc(256, stream=stream), bytes(256)

        def life(nbytes: int) -> None:
            with pool.alloc(nbytes, stream=stream) as buffer, buffer.write(stream):
                pass

        def pinned(nbytes: int) -> None:
            pool.alloc(nbytes, memory="pinned").close()

        def stage() -> None:
            with pool.stage(stream) as transaction:
                for _ in range(16):
                    transaction.put(data)
                transaction.flush()

        self.time(
            "A6 one block", 5000, lambda: pool.free_raw(pool.alloc_raw(4 * KIB, stream), stream)
        )
        self.time("G2 hand a buffer over", 400, lambda: small.write(next(turns)).release())
        self.time("T4 upload 256 B", 200, lambda: small.upload(data, stream))
        self.time("download 256 B", 200, small.download)
        self.time("T1 stage 16 arrays", 25, stage)
        self.time("blocking guard", 2000, lambda: small.read_blocking().release())
        self.time("fence", 500, lambda: stream.fence().close())
        self.time("fill 256 B", 200, lambda: small.fill(1, stream))
        for name, nbytes in {"4 KiB": 4 * KIB, "64 MiB": 64 * MIB}.items():
            self.time(f"buffer's life, {name}", 500, partial(life, nbytes))
            self.time(f"pinned buffer, {name}", 500, partial(pinned, nbytes))
        uses = [gpupool.write(pool.alloc(4 * KIB)) for _ in range(8)]
        self.time(
            "G1 guard 8 buffers, last written here", 400, lambda: stream.guard(*uses).release()
        )

    def many(self, count: int) -> None:
        pool, stream, steps = self.pool, self.streams[0], 2000 // count
        sizes, ranges = [4 * KIB] * count, [range(64 * i, 64 * (i + 1)) for i in range(count)]

        def scope() -> None:
            with pool.scope(stream) as temporaries:
                for size in sizes:
                    temporaries.alloc(size)

        def partitioned() -> None:
            with pool.alloc_partitioned(64 * count, ranges, "float32", stream) as parts:
                parts.write(stream).release()

        def members() -> None:
            for member in [arena.alloc(size) for size in sizes]:
                member.close()

        self.time(
            f"batch of {count}",
            steps,
            lambda: pool.free_raw_batch(pool.alloc_raw_batch(sizes, stream), stream),
        )
        self.time(f"scope of {count}", steps, scope)
        self.time(f"partitioned buffer of {count}", steps, partitioned)
        with pool.arena(nbytes=sum(sizes)) as arena:
            self.time(f"arena of {count}", steps, members)

    def transfers(self) -> None:
        data = bytearray(b"\1") * (512 * MIB)
        with self.pool.alloc(len(data)) as buffer:

            def upload() -> None:
                buffer.upload(data, self.streams[0])
                buffer.synchronize()

            steps: dict[str, Step] = {"upload": upload, "download": lambda: buffer.download(data)}
            for way, step in steps.items():
                rates = [len(data) / ns for ns in measure(1, step, self.settle)]
                report(f"T3 {way} 512 MiB", "gpupool", "GB/s", rates)


def torch_peer() -> None:
    torch = importlib.import_module("torch")
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    turns, tensor = itertools.cycle([streams, streams[::-1]]), torch.empty(256, device="cuda")
    host = torch.zeros(256, dtype=torch.uint8)

    def hand_over() -> None:
        to, last = next(turns)
        to.wait_stream(last)
        tensor.record_stream(to)

    def upload() -> None:
        host.to("cuda", non_blocking=True)

    report(
        "G2 hand a buffer over", "PyTorch", "ns", measure(400, hand_over, torch.cuda.synchronize)
    )
    report("T4 upload 256 B", "PyTorch", "ns", measure(200, upload, torch.cuda.synchronize))


def cupy_peer() -> None:
    cupy = importlib.import_module("cupy")
    host, settle = (
        importlib.import_module("numpy").zeros(256, "uint8"),
        cupy.cuda.Device().synchronize,
    )
    alloc = cupy.cuda.alloc
    report("A6 one block", "CuPy", "ns", measure(5000, lambda: alloc(4 * KIB), settle))
    report("T4 upload 256 B", "CuPy", "ns", measure(200, lambda: cupy.asarray(host), settle))


def cuda_core_peer() -> None:
    device = importlib.import_module("cuda.core").Device()
    device.set_current()
    stream, resource = device.create_stream(), device.memory_resource
    times = measure(2000, lambda: resource.allocate(4 * KIB, stream=stream).close(), stream.sync)
    report("A6 one block", "cuda.core", "ns", times)


def main() -> None:
    with gpupool.Pool(os.environ.get("GPUPOOL_TEST_DEVICE", "auto")) as pool:
        ours = Ours(pool)
        ours.single()
        ours.many(10)
        ours.many(1000)
        ours.transfers()
        on_gpu = pool.info().driver == "cuda"
    for package, peer in {"torch": torch_peer, "cupy": cupy_peer, "cuda": cuda_core_peer}.items():
        if on_gpu and importlib.util.find_spec(package):
            peer()


if __name__ == "__main__":
    main()
