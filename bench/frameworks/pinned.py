"""Measures pinned memory in PyTorch, under its own host cache and under gpupool."""

import random
import time
from collections import defaultdict, deque
from functools import partial
from typing import Any

from calls import nanoseconds_per_call
from subjects import DEFAULT, OURS, JobError, report, start, together

MIB = 1 << 20
# The row, its unit, the job, and how many turns each process has.
ROWS = [
    ("M6 pinned over live, a loader of varying batches", "ratio", "loader", 1),
    ("M6 pinned over live, one growing tensor", "ratio", "growing", 1),
    ("P3 pin 4 GiB", "ms", "pin_large", 1),
    ("P3 pin_memory of 4 KiB", "ns", "pin_small", 15),
    ("P3 pin_memory of 4 KiB, and its upload", "ns", "pin_and_upload_small", 6),
]
# Two processes of the same program differ by some percent, so each allocator gets several.
PROCESSES = 2
BATCHES, PREFETCHED, BATCH_BYTES = 200, 4, (16 * MIB, 144 * MIB)
GROWING_BYTES = range(100 * MIB, 200 * MIB + 1, MIB)


class Jobs:
    """Only a subject's process makes one, so PyTorch is imported after the fork."""

    def __init__(self) -> None:
        import torch

        self._torch = torch

    def load(self) -> None:
        most_bytes = max(BATCH_BYTES[1], GROWING_BYTES[-1])
        self._device = self._torch.empty(most_bytes, dtype=self._torch.uint8, device="cuda")
        self._small = self._torch.zeros(4096, dtype=self._torch.uint8)

    def release(self) -> None:
        self._torch.cuda.synchronize()
        self._torch._C._host_emptyCache()
        self._torch.cuda.reset_peak_host_memory_stats()

    def _pin(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, pin_memory=True)

    def _held_over_live(self, sizes: list[int], prefetched: int) -> float:
        """Each step drops a tensor with its copy in flight, and ends as `loss.item()` would."""
        queue: deque[Any] = deque()
        most_live = 0
        for nbytes in sizes:
            queue.append(self._pin(nbytes))
            most_live = max(most_live, sum(map(len, queue)))
            if len(queue) > prefetched:
                self._device[: len(queue[0])].copy_(queue.popleft(), non_blocking=True)
                self._torch.cuda.synchronize()
        return float(self._torch.cuda.host_memory_stats()["allocated_bytes.peak"] / most_live)

    def loader(self) -> float:
        dice = random.Random(0)
        sizes = [dice.randint(*BATCH_BYTES) for _ in range(BATCHES)]
        return self._held_over_live(sizes, PREFETCHED)

    def growing(self) -> float:
        return self._held_over_live(list(GROWING_BYTES), 0)

    def pin_large(self) -> float:
        began = time.perf_counter()
        _kept = self._pin(4096 * MIB)
        return 1000 * (time.perf_counter() - began)

    def pin_small(self) -> float:
        return nanoseconds_per_call(self._small.pin_memory)

    def pin_and_upload_small(self) -> float:
        upload = partial(self._device[: len(self._small)].copy_, non_blocking=True)
        return nanoseconds_per_call(lambda: upload(self._small.pin_memory()))


def main() -> None:
    subjects = start([DEFAULT, OURS] * PROCESSES, "pinned")
    together(subjects, "load")
    failures = []
    for row, unit, job, turns in ROWS:
        samples = defaultdict(list)
        try:
            # A ratio is the same in every process.
            for subject in subjects[:2] if unit == "ratio" else subjects * turns:
                samples[subject.name].append(subject.do(job))
            together(subjects, "release")
        except JobError as error:
            failures.append(f"{row}: {error}")
            continue
        for name, figures in samples.items():
            report(row, name, unit, figures)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
