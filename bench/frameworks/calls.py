"""Times an array's allocation and drop in PyTorch and CuPy, under stock and under gpupool."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from subjects import DEFAULT, OURS, JobError, on_the_common_core, report, start, together

ROWS = [
    ("PyTorch", "A6 torch.empty_like, default stream", False),
    ("PyTorch", "A6 torch.empty_like, side stream", True),
    ("CuPy", "A6 cupy.empty, null stream", False),
    ("CuPy", "A6 cupy.empty, on a stream", True),
]
# Two processes of the same program differ by some percent, so each allocator gets several.
PROCESSES, TURNS, CALLS = 3, 25, 5_000
COUNT = 1024


@on_the_common_core()
def nanoseconds_per_call(allocate: Callable[[], object]) -> float:
    for _ in range(CALLS // 10):
        allocate()
    start_ns = time.perf_counter_ns()
    for _ in range(CALLS):
        allocate()
    return (time.perf_counter_ns() - start_ns) / CALLS


class Jobs:
    """Only a subject's process makes one, so the frameworks are imported after the fork."""

    def __init__(self) -> None:
        self._streams: dict[tuple[str, bool], Any] = {}
        self._allocate: dict[str, Callable[[], object]] = {}

    def load(self) -> None:
        import cupy
        import torch

        if torch.cuda.get_allocator_backend() == OURS:
            import gpupool.cupy

            gpupool.cupy.install()
        self._allocate = {
            "PyTorch": partial(torch.empty_like, torch.empty(COUNT, device="cuda")),
            "CuPy": partial(cupy.empty, COUNT, cupy.float32),
        }
        self._streams = {
            ("PyTorch", False): torch.cuda.stream(torch.cuda.default_stream()),
            ("PyTorch", True): torch.cuda.stream(torch.cuda.Stream()),
            ("CuPy", False): cupy.cuda.Stream.null,
            ("CuPy", True): cupy.cuda.Stream(non_blocking=True),
        }

    def measure(self, framework: str, on_side_stream: bool) -> float:
        with self._streams[framework, on_side_stream]:
            return nanoseconds_per_call(self._allocate[framework])


def main() -> None:
    subjects = start([DEFAULT, OURS] * PROCESSES, "calls")
    together(subjects, "load")
    failures = []
    for framework, row, on_side_stream in ROWS:
        samples = defaultdict(list)
        try:
            for subject in subjects * TURNS:
                name = OURS if subject.name == OURS else f"{framework} default"
                samples[name].append(subject.do("measure", framework, on_side_stream))
        except JobError as error:
            failures.append(f"{row}: {error}")
            continue
        for name, times in samples.items():
            report(row, name, "ns", times, framework)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
