"""Writes programs that are right under a framework's reuse rule, and under no stricter one.

A writer keeps a vector clock for each stream, and adds a wait only where the rule demands one, as
late as it can. Dropping an array leaves its uses as a debt of the cache that gets the block, and a
stream pays that debt, by waiting, only when it next allocates from that cache.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from . import program as p

MIB = 1 << 20
SCENES = 24
MOST_LIVE_ARRAYS = 4  # between scenes
SMALL_WORDS = [1, 3, 128, 129, 1000, 16_384, 200_000]
LARGE_WORDS = [MIB // 4 * mib + extra for mib, extra in [(1, 1), (3, 0), (9, 77), (16, 0), (40, 0)]]
DELAYS_MS = [4, 8, 12]
VALUE_STEP = 1000  # Array n starts at 1000 * n, so a wrong value names the array that wrote it.


def generate(seed, rule):
    # Where a broken capture spoils the process, it comes once in a long run of seeds.
    period = 5 if rule.recovers_from_a_broken_capture else 40
    broken = seed % period == period - 1
    return _Writer(seed, rule, broken, limited=seed % 4 == 2 and not broken).write()


@dataclass(eq=False)
class _Array:
    number: int
    words: int
    value: int
    owner: p.Stream
    written: Counter = field(default_factory=Counter)
    uses: Counter = field(default_factory=Counter)
    recorded: set = field(default_factory=set)


@dataclass(eq=False)
class _Graph:
    number: int
    stream: p.Stream
    source: _Array
    output: _Array
    samples: list  # each row that a replay adds to, with the amount


class _Writer:
    """Clocks are Counters from a stream to a position on it, so `|` joins and `<=` compares."""

    def __init__(self, seed, rule, broken, limited):
        self.random, self.rule = random.Random(seed), rule
        self.broken, self.limited = broken, limited
        self.steps, self.rows = [], []
        self.clocks, self.debts, self.host = defaultdict(Counter), defaultdict(Counter), Counter()
        self.arrays, self.graphs = [], []  # An array that a graph uses is in `graphs` only.
        self.short_lived = p.FIRST_SHORT_LIVED
        self.capture = None  # the BeginCapture that is under way
        self.pool_is_open = False
        self.arrays_made = self.graphs_made = self.most_live = 0
        # Few sizes make it likely that a freed block suits the next request.
        self.sizes = self.random.sample(SMALL_WORDS, 2) + self.random.sample(LARGE_WORDS, 2)

    def write(self):
        weights = {self.late_wait: 6, self.fork_and_join: 2, self.scattered_uses: 3}
        weights |= {self.replace_stream: 2, self.empty_cache: 1}
        # Stock cannot make room under a limit while a capture or a private pool is open.
        if not self.limited:
            weights |= {self.capture_graph: 2, self.replay: 3, self.drop_some_graph: 1}
        # PyTorch 2.11 aborts if a private pool is dropped after a broken capture.
        if not self.limited and not self.broken:
            weights[self.toggle_pool] = 1
        scenes = self.random.choices(list(weights), list(weights.values()), k=SCENES)
        if self.broken:
            scenes.insert(SCENES // 2, self.break_capture)
        for scene in scenes:
            scene()
            while len(self.arrays) > MOST_LIVE_ARRAYS:
                self.retire(self.random.choice(self.arrays))
        self.drop_graphs()
        for array in list(self.arrays):
            self.retire(array)
        if self.pool_is_open:
            self.toggle_pool()
        return p.Program(self.steps, self.rows, self.limit_bytes() if self.limited else None)

    def limit_bytes(self):
        """Stock always fits in this: at worst, each live array pins one whole segment."""
        segment_bytes = max(4 * max(self.sizes), 20 * MIB)
        return self.most_live * segment_bytes + 64 * MIB

    # Choices.

    def streams(self, but=()):
        """Lists the streams that can take eager work now."""
        every = [p.DEFAULT, *p.OWN, p.EXTERNAL, self.short_lived, *p.PER_THREAD]
        if self.capture:
            but = [*but, self.capture.stream, p.Stream("per-thread", self.capture.thread)]
        return [stream for stream in every if stream not in but]

    def allocating_streams(self, but=()):
        # Where graphs own no memory, their temporaries lie in the cache of the capturing stream.
        if not self.rule.graphs_own_their_memory:
            but = [*but, *(graph.stream for graph in self.graphs)]
        return self.streams(but)

    def thread_for(self, stream):
        if stream.kind == "per-thread":
            return stream.number
        if self.capture and stream == self.capture.stream:
            return self.capture.thread
        busy = self.capture.thread if self.capture else None
        return self.random.choice([thread for thread in range(p.THREADS) if thread != busy])

    def cache_of(self, stream):
        """Stock knows a stream by its handle, so streams that share a handle share a cache."""
        apart = self.rule.tells_per_thread_streams_apart
        shared = stream.kind == "short-lived" or (stream.kind == "per-thread" and not apart)
        return stream.kind if shared else stream

    def chance(self, probability):
        return self.random.random() < probability

    # Single steps, each with the waits that it needs.

    def emit(self, kind, stream, *arguments):
        self.steps.append(kind(self.thread_for(stream), stream, *arguments))

    def queue(self, kind, stream, *arguments):
        """Emits work for the device, and returns its position."""
        self.emit(kind, stream, *arguments)
        self.clocks[stream][stream] += 1
        return Counter({stream: self.clocks[stream][stream]})

    def order(self, stream, after):
        self.clocks[stream] |= self.host
        for other, position in after.items():
            if self.clocks[stream][other] < position:
                self.emit(p.Wait, stream, other)
                self.clocks[stream] |= self.clocks[other]

    def pay_debt(self, stream):
        self.order(stream, self.debts[self.cache_of(stream)])

    def synchronize(self, stream):
        self.emit(p.Synchronize, stream)
        self.host |= self.clocks[stream]

    def delay(self, stream):
        self.emit(p.Delay, stream, self.random.choice(DELAYS_MS))

    def new_array(self, stream, words=None):
        self.arrays_made += 1
        words = words or self.random.choice(self.sizes)
        return _Array(self.arrays_made, words, VALUE_STEP * self.arrays_made, stream)

    def allocate(self, stream, words=None):
        array = self.new_array(stream, words)
        self.pay_debt(stream)
        array.written = self.queue(p.Allocate, stream, array.number, array.words, array.value)
        array.uses |= array.written
        self.arrays.append(array)
        self.most_live = max(self.most_live, len(self.arrays))
        return array

    def add(self, stream, array):
        amount = self.random.randint(1, 9)
        self.order(stream, array.uses)
        array.written = self.queue(p.Add, stream, array.number, amount)
        array.uses |= array.written
        array.value += amount

    def new_row(self, array, total):
        self.rows.append(p.Row(array.number, array.words, total))
        return len(self.rows) - 1

    def sample(self, stream, array):
        self.order(stream, array.written)
        array.uses |= self.queue(p.Sample, stream, array.number, self.new_row(array, array.value))

    def record_stream(self, stream, array):
        # Stock records its event at the drop, or later, by which time a short-lived stream may be
        # gone and a per-thread one may be another thread's. It also forgets a record_stream that
        # came while any capture or private pool was open.
        reliable = stream.kind in ("default", "own", "external")
        if self.rule.has_record_stream and reliable and not (self.capture or self.pool_is_open):
            self.emit(p.RecordStream, stream, array.number)
            array.recorded.add(stream)

    def drop(self, array, under=None):
        self.emit(p.Drop, under or self.random.choice(self.streams()), array.number)
        unrecorded = {s: position for s, position in array.uses.items() if s not in array.recorded}
        self.debts[self.cache_of(array.owner)] |= Counter(unrecorded)
        self.arrays.remove(array)

    def retire(self, array):
        self.sample(self.random.choice(self.streams()), array)
        self.drop(array)

    def overwrite(self, stream, words):
        """Takes and fills any memory of that size which the allocator lets the stream have."""
        for array in [self.allocate(stream, words) for _ in range(self.random.randint(2, 3))]:
            if self.chance(0.5):
                self.sample(stream, array)
            if self.chance(0.8):
                self.drop(array)

    # Scenes.

    def late_wait(self):
        owner, thief = self.random.sample(self.allocating_streams(), 2)
        user = self.random.choice(self.streams(but=[owner, thief]))
        array = self.allocate(owner)
        # An idle owner tempts an allocator to pass the block on, and an idle thief strikes in time.
        if not self.capture and self.chance(0.8):
            self.pay_debt(thief)
            self.synchronize(thief)
            self.synchronize(owner)
        self.order(user, array.written)
        self.delay(user)
        if self.chance(0.3):
            self.add(user, array)
        self.sample(user, array)
        if self.chance(0.35):
            self.record_stream(user, array)
        self.drop(array, under=self.random.choice([owner, owner, thief, user, None]))
        if self.chance(0.1):
            self.empty_cache()
        elif not self.capture and self.chance(0.5):
            self.synchronize(owner)
        self.overwrite(thief, array.words)
        if self.chance(0.6):
            self.overwrite(owner, array.words)

    def fork_and_join(self):
        trunk, *branches = self.random.sample(self.allocating_streams(), 4)
        words = self.random.choice(self.sizes)
        sources = [self.allocate(trunk, words) for _ in branches]
        if self.chance(0.5):
            self.synchronize(trunk)
        for branch, source in zip(branches, sources, strict=True):
            self.allocate(branch, words)
            self.order(branch, source.written)
            self.delay(branch)
            self.sample(branch, source)
            self.drop(source, under=trunk)
        self.allocate(trunk, words)

    def scattered_uses(self):
        for _ in range(6):
            if not self.arrays or self.chance(0.25):
                self.allocate(self.random.choice(self.allocating_streams()))
            use = self.random.choice([self.add, self.sample, self.sample, self.record_stream])
            use(self.random.choice(self.streams()), self.random.choice(self.arrays))
            if self.chance(0.25):
                self.drop(self.random.choice(self.arrays))

    def replace_stream(self):
        old = self.short_lived
        early, late = self.allocate(old), self.allocate(old)
        self.delay(old)
        self.sample(old, early)
        self.sample(old, late)
        self.drop(early)
        self.short_lived = p.Stream(old.kind, old.number + 1)
        self.emit(p.Replace, old, self.short_lived)
        self.drop(late, under=self.random.choice([self.short_lived, None]))
        self.overwrite(self.random.choice(self.allocating_streams()), late.words)
        self.overwrite(self.short_lived, early.words)

    def empty_cache(self):
        holds_a_graphs_memory = self.graphs and not self.rule.graphs_own_their_memory
        if not (self.capture or self.pool_is_open or holds_a_graphs_memory):
            self.emit(p.EmptyCache, self.random.choice(self.streams()))

    def toggle_pool(self):
        self.emit(p.ClosePool if self.pool_is_open else p.OpenPool, p.DEFAULT)
        self.pool_is_open = not self.pool_is_open

    def begin_capture(self):
        """Returns the capturing stream, and an array of its own to drop during the capture."""
        stream = self.random.choice([s for s in self.allocating_streams() if s in p.OWN])
        self.overwrite(stream, self.random.choice(self.sizes))
        doomed = self.allocate(stream)
        # No stream can wait for one that is capturing, so the host waits for it beforehand.
        self.synchronize(stream)
        self.graphs_made += 1
        self.emit(p.BeginCapture, stream, self.graphs_made)
        self.capture = self.steps[-1]
        return stream, doomed

    def end_capture(self, broken):
        self.emit(p.EndCapture, self.capture.stream, self.capture.graph, broken)
        self.capture = None

    def allocate_in_capture(self):
        array = self.new_array(self.capture.stream)
        self.emit(p.Allocate, array.owner, array.number, array.words, array.value)
        return array

    def capture_graph(self):
        if len(self.graphs) == 2:
            self.drop_some_graph()
        source = self.allocate(self.random.choice(self.allocating_streams()))
        self.arrays.remove(source)
        stream, doomed = self.begin_capture()
        temporary = self.allocate_in_capture()
        self.delay(stream)
        self.drop(doomed, under=self.random.choice([stream, None]))
        self.late_wait()
        samples = [(self.new_row(array, 0), array.value) for array in (temporary, source)]
        for row, _ in samples:
            self.emit(p.Sample, stream, self.rows[row].array, row)
        self.emit(p.Drop, stream, temporary.number)
        output = self.allocate_in_capture()
        self.scattered_uses()
        self.end_capture(broken=False)
        self.graphs.append(_Graph(self.graphs_made, stream, source, output, samples))
        self.replay(self.graphs[-1])

    def break_capture(self):
        # PyTorch 2.11 may refuse to replay an earlier graph after a broken capture.
        self.drop_graphs()
        stream, doomed = self.begin_capture()
        temporary = self.allocate_in_capture()
        self.emit(p.BreakCapture, stream)
        self.drop(doomed, under=stream)
        self.emit(p.Drop, stream, temporary.number)
        self.late_wait()
        self.end_capture(broken=True)
        self.overwrite(stream, doomed.words)

    def replay(self, graph=None):
        if not self.graphs:
            return
        graph = graph or self.random.choice(self.graphs)
        stream = self.random.choice(self.streams())
        self.order(stream, graph.source.written | graph.output.uses)
        if not self.rule.graphs_own_their_memory:
            self.order(stream, self.debts[graph.stream])
        graph.output.written = self.queue(p.Replay, stream, graph.number)
        graph.output.uses |= graph.output.written
        graph.source.uses |= graph.output.written
        for row, amount in graph.samples:
            self.rows[row].total += amount
        temporary_words = self.rows[graph.samples[0][0]].words
        self.overwrite(self.random.choice(self.allocating_streams(but=[stream])), temporary_words)
        self.sample(self.random.choice(self.streams()), graph.output)

    def drop_graph(self, graph):
        self.emit(p.DropGraph, self.random.choice(self.streams()), graph.number)
        self.graphs.remove(graph)
        if not self.rule.graphs_own_their_memory:
            self.debts[graph.stream] |= graph.output.written
        self.arrays += [graph.source, graph.output]

    def drop_some_graph(self):
        if self.graphs:
            graph = self.random.choice(self.graphs)
            self.replay(graph)
            self.drop_graph(graph)
            temporary_words = self.rows[graph.samples[0][0]].words
            self.overwrite(self.random.choice(self.allocating_streams()), temporary_words)

    def drop_graphs(self):
        for graph in list(self.graphs):
            self.drop_graph(graph)
