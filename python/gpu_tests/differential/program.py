"""A program as data that names no framework.

Every word of an array holds the same 32-bit integer. The host takes one step at a time, each on
the thread and under the current stream that the step names, and the device runs behind it.
"""

from dataclasses import dataclass
from typing import NamedTuple

THREADS = 3
SAMPLES = 256


class Stream(NamedTuple):
    kind: str
    number: int = 0  # for a per-thread stream, its thread

    def __repr__(self):
        return f"{self.kind}-{self.number}"


DEFAULT = Stream("default")
OWN = [Stream("own", number) for number in range(4)]
EXTERNAL = Stream("external")
PER_THREAD = [Stream("per-thread", thread) for thread in (1, 2)]
FIRST_SHORT_LIVED = Stream("short-lived")  # an external stream that Replace destroys


@dataclass(frozen=True)
class Rule:
    """What a framework's own allocator lets a program count on."""

    has_record_stream: bool
    tells_per_thread_streams_apart: bool
    graphs_own_their_memory: bool
    recovers_from_a_broken_capture: bool


RULES = {
    "torch": Rule(
        has_record_stream=True,
        tells_per_thread_streams_apart=False,
        graphs_own_their_memory=True,
        # PyTorch 2.11 believes ever after that a capture is under way, and empties no cache.
        recovers_from_a_broken_capture=False,
    ),
    "cupy": Rule(
        has_record_stream=False,
        tells_per_thread_streams_apart=True,
        graphs_own_their_memory=False,
        recovers_from_a_broken_capture=True,
    ),
}


@dataclass(frozen=True)
class Step:
    thread: int
    stream: Stream


@dataclass(frozen=True)
class Allocate(Step):
    """Makes an array and fills it."""

    array: int
    words: int
    value: int


@dataclass(frozen=True)
class Add(Step):
    array: int
    amount: int


@dataclass(frozen=True)
class Sample(Step):
    """Adds evenly spaced words of the array to a row of the results.

    A reduction would see every word, but it allocates, which a program may not do at every point.
    """

    array: int
    row: int


@dataclass(frozen=True)
class RecordStream(Step):
    array: int


@dataclass(frozen=True)
class Drop(Step):
    array: int


@dataclass(frozen=True)
class Delay(Step):
    milliseconds: int


@dataclass(frozen=True)
class Wait(Step):
    """Makes the stream wait for all that has been queued on another, which may be destroyed."""

    other: Stream


class Synchronize(Step):
    """Makes the host wait for the stream."""


@dataclass(frozen=True)
class Replace(Step):
    """Destroys the stream and creates another, to which the driver may give the same handle."""

    successor: Stream


@dataclass(frozen=True)
class BeginCapture(Step):
    graph: int


class BreakCapture(Step):
    """Invalidates the capture on the stream."""


@dataclass(frozen=True)
class EndCapture(Step):
    graph: int
    broken: bool


@dataclass(frozen=True)
class Replay(Step):
    graph: int


@dataclass(frozen=True)
class DropGraph(Step):
    graph: int


class OpenPool(Step):
    """Has a bystander thread route its own allocations to a private pool."""


class ClosePool(Step):
    """Has the bystander leave its pool and drop it."""


class EmptyCache(Step):
    """Asks the allocator to give its idle memory back."""


@dataclass
class Row:
    """What a row of the results must hold: `total` in each sampled column, and 0 in the rest."""

    array: int
    words: int
    total: int

    def columns(self):
        sampled = len(range(0, self.words, sample_stride(self.words)))
        return [self.total] * sampled + [0] * (SAMPLES - sampled)


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    rows: list[Row]
    limit_bytes: int | None

    @property
    def breaks_a_capture(self):
        return any(isinstance(step, BreakCapture) for step in self.steps)


def sample_stride(words):
    return -(-words // SAMPLES)
