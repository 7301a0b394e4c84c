"""Checks the generator of gpu_tests/differential on a model of the frameworks' own allocators.

The model shares no logic with the generator. It runs no allocator either: a program must be right
whichever block it is given, so each allocation is held against every block that it could get.
"""

import dataclasses
from collections import Counter, defaultdict

import pytest

from gpu_tests.differential import program as p
from gpu_tests.differential.generator import generate

SEEDS = range(40)
every_rule = pytest.mark.parametrize("rule", p.RULES.values(), ids=p.RULES)


@dataclasses.dataclass(eq=False)
class Block:
    owner: p.Stream
    words: int
    value: int = 0
    last_write: Counter = dataclasses.field(default_factory=Counter)
    uses: Counter = dataclasses.field(default_factory=Counter)
    recorded: set = dataclasses.field(default_factory=set)
    graph: int | None = None  # the graph in whose capture it was allocated
    passed: Counter | None = None  # the work that the allocator awaits before any reuse


class Stock:
    """A freed block returns to the streams that have its stream's handle, after record_stream."""

    def __init__(self, rule):
        self.rule, self.races = rule, []
        self.clocks, self.host = defaultdict(Counter), Counter()
        self.live, self.freed, self.totals = {}, [], Counter()
        self.capturing, self.graphs, self.destroyed = {}, {}, set()

    def handle(self, stream):
        if stream.kind == "per-thread" and not self.rule.tells_per_thread_streams_apart:
            return stream.kind
        return stream.kind if stream.kind == "short-lived" else stream

    def may_take(self, stream, _words, block):
        private = block.graph is not None and self.rule.graphs_own_their_memory
        return not private and self.handle(stream) == self.handle(block.owner)

    def awaited(self, block, _current):
        return set(block.recorded)

    def play(self, steps):
        for step in steps:
            assert step.stream not in self.destroyed
            assert step.stream.kind != "per-thread" or step.stream.number == step.thread
            self.clocks[step.stream] |= self.host
            self.take(step)
        assert not (self.live or self.graphs or self.capturing)
        return self

    def take(self, step):
        stream, clock = step.stream, self.clocks[step.stream]
        match step:
            case p.Allocate():
                self.allocate(step)
            case p.Add() | p.Sample():
                self.launch(step, self.live[step.array], [])
            case p.RecordStream():
                self.live[step.array].recorded.add(stream)
            case p.Drop():
                block = self.live.pop(step.array)
                block.passed = Counter()
                for awaited in self.awaited(block, stream):
                    block.passed |= self.clocks[awaited]
                self.freed.append(block)
            case p.Wait():
                assert not {stream, step.other} & self.capturing.keys()
                clock |= self.clocks[step.other]
            case p.Synchronize():
                assert not self.capturing
                self.host |= clock
            case p.Replace():
                self.destroyed.add(stream)
            case p.BeginCapture():
                self.capturing[stream], self.graphs[step.graph] = step.graph, []
            case p.EndCapture():
                del self.capturing[stream]
                if step.broken:
                    del self.graphs[step.graph]
            case p.Replay():
                for captured, block, inherited in self.graphs[step.graph]:
                    assert block.graph == step.graph or block.passed is None, "its input is gone"
                    self.run(captured, stream, block, inherited)
            case p.DropGraph():
                del self.graphs[step.graph]
            case p.EmptyCache():
                assert not self.capturing
                # Giving memory to the driver waits for the device, but not for later replays.
                if not self.rule.graphs_own_their_memory:
                    self.races += [step for block in self.freed if block.graph in self.graphs]

    def allocate(self, step):
        graph = self.capturing.get(step.stream)
        candidates = [b for b in self.freed if self.may_take(step.stream, step.words, b)]
        if graph is not None and self.rule.graphs_own_their_memory:
            candidates = []
        self.races += [step for b in candidates if b.graph in self.graphs and b.graph != graph]
        self.live[step.array] = Block(step.stream, step.words, graph=graph)
        self.launch(step, self.live[step.array], candidates)

    def launch(self, step, block, inherited):
        if step.stream in self.capturing:
            self.graphs[self.capturing[step.stream]].append((step, block, inherited))
        else:
            self.run(step, step.stream, block, inherited)

    def run(self, step, stream, block, inherited):
        clock = self.clocks[stream]
        clock[stream] += 1
        position = Counter({stream: clock[stream]})
        must_follow = block.last_write if isinstance(step, p.Sample) else block.uses
        if not must_follow <= clock or any(not b.uses <= clock | b.passed for b in inherited):
            self.races.append(step)
        block.uses |= position
        if isinstance(step, p.Sample):
            self.totals[step.row] += block.value
        else:
            block.value = block.value + step.amount if isinstance(step, p.Add) else step.value
            block.last_write = position


class AnyStreamAfterOwnerAndCurrent(Stock):
    """Any stream may have a block once its own stream and the one current at the drop pass."""

    def may_take(self, stream, words, block):
        return block.graph is None and words == block.words

    def awaited(self, block, current):
        return {block.owner, current, *block.recorded}


class DeafToRecordStream(Stock):
    def awaited(self, _block, _current):
        return set()


class OneCacheForPerThreadStreams(Stock):
    def handle(self, stream):
        return stream.kind if stream.kind == "per-thread" else super().handle(stream)


class GraphsLoseTheirMemory(Stock):
    def may_take(self, stream, words, block):
        in_a_graph = block.graph in self.graphs and stream not in self.capturing
        return (in_a_graph and words == block.words) or super().may_take(stream, words, block)


@every_rule
def test_programs_are_right_under_their_rule(rule):
    for seed in SEEDS:
        program = generate(seed, rule)
        model = Stock(rule).play(program.steps)
        assert model.races == [], f"seed {seed}"
        assert [row.total for row in program.rows] == [v for _, v in sorted(model.totals.items())]


@pytest.mark.parametrize(
    ("framework", "allocator", "least_share"),
    [
        ("torch", AnyStreamAfterOwnerAndCurrent, 1),
        ("cupy", AnyStreamAfterOwnerAndCurrent, 1),
        ("torch", DeafToRecordStream, 0.5),
        ("cupy", OneCacheForPerThreadStreams, 0.5),
        ("torch", GraphsLoseTheirMemory, 0.5),
        ("cupy", GraphsLoseTheirMemory, 0.5),
    ],
)
def test_programs_race_under_an_allocator_that_asks_more_of_them(framework, allocator, least_share):
    rule, seeds = p.RULES[framework], SEEDS[:12]
    racy = [seed for seed in seeds if allocator(rule).play(generate(seed, rule).steps).races]
    assert len(racy) >= least_share * len(seeds)


@every_rule
def test_programs_race_without_their_waits(rule):
    steps = [step for step in generate(0, rule).steps if not isinstance(step, p.Wait)]
    assert Stock(rule).play(steps).races


@every_rule
def test_the_first_seeds_take_every_kind_of_step_and_repeat(rule):
    programs = [generate(seed, rule) for seed in SEEDS]
    kinds = {type(step) for program in programs for step in program.steps}
    assert set(p.Step.__subclasses__()) - kinds == (
        set() if rule.has_record_stream else {p.RecordStream}
    )
    assert any(program.limit_bytes for program in programs)
    assert programs[-1] == generate(SEEDS[-1], rule)
