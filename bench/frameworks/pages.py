"""Measures PyTorch programs of awkward shapes, under the stock allocators and under gpupool."""

import time
from collections.abc import Callable
from typing import Any

from subjects import DEFAULT, EXPANDABLE, OURS, JobError, report, start, together

MIB, GIB = 1 << 20, 1 << 30
# The row, its unit, and the job with its arguments.
ROWS: list[tuple[str, str, tuple[Any, ...]]] = [
    ("M5 reserved beyond live after a trim, 200 survivors", "MiB", ("left_by_survivors",)),
    ("P1 coarse to fine, a warm round", "ms", ("time_of", "coarse_to_fine", 12)),
    ("P1 coarse to fine, reserved", "MiB", ("last_peak",)),
    ("P2 24 GiB in 6 tensors, and empty_cache", "ms", ("time_of", "few_and_emptied", 8)),
    ("P2 6 GiB in 64 tensors, and empty_cache", "ms", ("time_of", "many_and_emptied", 8)),
    ("M2 least room, a growing temporary", "MiB", ("least_room", "growing")),
    ("M2 least room, survivors", "MiB", ("least_room", "survivors")),
    ("M2 least room, coarse to fine", "MiB", ("least_room", "coarse_to_fine")),
]
ROOM_STEP = 16 * MIB


class Jobs:
    """Only a subject's process makes one, so PyTorch is imported after the fork."""

    def __init__(self) -> None:
        import torch

        self._torch = torch

    def _new(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes // 4, device="cuda").fill_(1)

    def release(self) -> None:
        self._new(4)  # loads the kernel while there is room
        self._torch.cuda.synchronize()
        self._torch.cuda.empty_cache()
        self._torch.cuda.reset_peak_memory_stats()

    def growing(self) -> None:
        kept = []
        for nbytes in range(GIB, 3 * GIB, 8 * MIB):
            temporary = self._new(nbytes)
            kept.append(self._new(2400 * 1024))
            del temporary

    def _survivors(self) -> list[Any]:
        pairs = [(self._new(32 * MIB), self._new(2 * MIB)) for _ in range(200)]
        return [small for _, small in pairs]

    def survivors(self) -> None:
        _kept = self._survivors()
        self._new(200 * 32 * MIB)

    def coarse_to_fine(self) -> None:
        """A net that runs on an image at four scales, with kernels as short as they can be."""
        _state = self._new(15 * MIB)
        for unit in (24 * MIB + 8192, 95 * MIB + 8192, 380 * MIB + 8192, 1500 * MIB + 8192):
            for _ in range(5):
                whole, padded, sensed = map(self._new, (unit, unit + 2 * MIB, unit))
                del padded, _state
                joined = self._new(2 * unit)
                del sensed
                hidden = self._new(4 * unit)
                del joined
                hidden = self._new(4 * unit)
                _state = self._new(unit * 13 // 16)
                del hidden
                _state = self._new(unit * 13 // 16)
                del whole

    def _allocate_and_empty(self, count: int, nbytes: int) -> None:
        held = [self._new(nbytes) for _ in range(count)]
        del held
        self._torch.cuda.empty_cache()

    def few_and_emptied(self) -> None:
        self._allocate_and_empty(6, 4 * GIB)

    def many_and_emptied(self) -> None:
        self._allocate_and_empty(64, 96 * MIB)

    def left_by_survivors(self) -> list[float]:
        _kept = self._survivors()
        cuda = self._torch.cuda
        cuda.empty_cache()
        return [(cuda.memory_reserved() - cuda.memory_allocated()) / MIB]

    def time_of(self, shape: str, rounds: int) -> list[float]:
        """Leaves out the first third of the rounds."""
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            getattr(self, shape)()
            self._torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - began))
        self._peak = self._torch.cuda.max_memory_reserved()
        return times[rounds // 3 :]

    def last_peak(self) -> list[float]:
        return [self._peak / MIB]

    def least_room(self, shape: str) -> list[float]:
        """Climbs from the live bytes in growing steps, and bisects once the shape has completed."""
        run = getattr(self, shape)
        run()
        too_few, enough = self._torch.cuda.max_memory_allocated() // ROOM_STEP - 1, 0
        stride = 2
        while enough != too_few + 1:
            steps = (too_few + enough) // 2 if enough else too_few + stride
            if self._completes(run, steps * ROOM_STEP):
                enough = steps
            else:
                too_few, stride = steps, 4 * stride
        return [enough * ROOM_STEP / MIB]

    def _completes(self, run: Callable[[], None], room: int) -> bool:
        from ballast import device_with_only

        self.release()
        with device_with_only(room):
            try:
                run()
            except self._torch.OutOfMemoryError:
                return False
        return True


def main() -> None:
    subjects = start([DEFAULT, EXPANDABLE, OURS], "pages")
    together(subjects, "release")
    failures = []
    for row, unit, job in ROWS:
        for subject in subjects:
            try:
                report(row, subject.name, unit, subject.do(*job))
            except JobError as error:
                failures.append(f"{row}: {error}")
            subject.do("release")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
