"""The verbs of the shared scenarios."""

import operator
import tempfile
import threading
import weakref
from array import array
from pathlib import Path

import gpupool

PATIENCE_SECONDS = 10
DTYPE = "uint32"
USES = {"read": gpupool.read, "write": gpupool.write}
OPERATORS = {"==": operator.eq, "!=": operator.ne, "<=": operator.le, "%": lambda a, b: a % b == 0}


def pairs(words):
    return zip(words[::2], words[1::2], strict=True)


def ranges(words):
    return [gpupool.Range(offset, count) for offset, count in pairs(words)]


class Owner:
    """Stands for whatever owns wrapped memory."""


class Verbs:
    """The state of one scenario, with a method for each verb."""

    def __init__(self, directory: Path, device: str):
        self.values = {}
        self._directory, self._device = directory, device
        self._resumed = threading.Event()
        self._gave_up = False
        self._callbacks = 0
        self._called = threading.Condition()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.resume()
        for value in reversed(self.values.values()):
            if not isinstance(value, int):
                self.close(value)
        assert not self._gave_up, "something waited for the stalled stream"

    def perform(self, line: str) -> list:
        verb, *words = line.split()
        if verb == "discard":
            del self.values[words[0]]
            return []
        results = getattr(self, verb)(*map(self._value, words))
        return results if isinstance(results, list) else [results]

    def _value(self, word):
        if word == "-":
            return None
        return int(word) if word.removeprefix("-").isdigit() else self.values.get(word, word)

    def _count(self, error=None):
        with self._called:
            self._callbacks += error is None
            self._called.notify_all()

    def open(self, device, limit, staging_limit, pinned_limit):
        return gpupool.Pool(
            device or self._device,
            limit=limit or None,
            staging_limit=staging_limit or None,
            pinned_limit=pinned_limit or None,
        )

    def default(self):
        return gpupool.default_pool(self._device)

    def retire(self, device):
        gpupool.close_default_pool(device or self.default().info().device)

    def close(self, handle):
        with handle:
            pass

    def info(self, handle):
        match handle:
            case gpupool.Pool():
                info = handle.info()
                return [info.limit, info.page_bytes]
            case gpupool.Buffer():
                info = handle.info()
                return [info.count, info.offset, info.memory == "pinned", info.id]
            case gpupool.Arena():
                info = handle.info()
                return [info.capacity_bytes, info.used_bytes, info.largest_free_bytes, info.buffers]
            case gpupool.Guard():
                return [handle.ptr, handle.nbytes]
            case gpupool.Partitioned():
                return len(handle)
            case gpupool.Fence():
                return handle.done
        return handle.handle

    def stats(self, owner):
        s = owner.stats()
        if isinstance(owner, gpupool.Stream):
            return [s.live_bytes, s.peak_live_bytes]
        return [s.live_bytes, s.peak_live_bytes, s.reserved_bytes, s.pinned_live_bytes]

    def limit(self, pool, nbytes):
        pool.set_limit(nbytes)

    def trim(self, pool):
        pool.trim()

    def reset(self, pool):
        pool.reset_peaks()

    def pressure(self, pool, buffer):
        def make_room(_nbytes):
            buffer.close()
            self._count()

        return pool.on_pressure(make_room)

    def stream(self, pool, handle=None, lasting=0):
        return pool.new_stream() if handle is None else pool.wrap_stream(handle, bool(lasting))

    def sync(self, handle):
        handle.synchronize()

    def fence(self, stream):
        return stream.fence()

    def wait(self, handle, what):
        if isinstance(handle, gpupool.Fence):
            what = None if what < 0 else what / 1000
        handle.wait(what)

    def notify(self, fence):
        fence.notify(self._count)

    def stall(self, stream):
        resumed = self._resumed = threading.Event()

        def wait():
            self._gave_up |= not resumed.wait(PATIENCE_SECONDS)

        stream.enqueue(wait)

    def resume(self):
        self._resumed.set()

    def callbacks(self, wanted):
        with self._called:
            self._called.wait_for(lambda: self._callbacks >= wanted, PATIENCE_SECONDS)
            assert self._callbacks == wanted, f"there were {self._callbacks}"

    def raw(self, owner, *words):
        match owner, *words:
            case gpupool.Framework(), nbytes:
                return owner.alloc_streamless(nbytes)
            case gpupool.Framework(), nbytes, handle, lasting:
                return owner.alloc(nbytes, handle, bool(lasting))
            case _, stream, nbytes:
                return owner.alloc_raw(nbytes, stream)
        stream, *sizes = words
        return owner.alloc_raw_batch(sizes, stream)

    def aligned(self, pool, stream, nbytes, align):
        return pool.alloc_raw_aligned(nbytes, align, stream)

    def use(self, owner, *words):
        if isinstance(owner, gpupool.Framework):
            ptr, user, handle, lasting = words
            owner.record_use(ptr, user, handle, bool(lasting))
        else:
            stream, ptr = words
            owner.record_use(ptr, stream)

    def free(self, owner, *words):
        match words:
            case [id_or_ptr]:
                owner.free(id_or_ptr)
            case [stream, ptr]:
                owner.free_raw(ptr, stream)
            case [stream, *ptrs]:
                owner.free_raw_batch(ptrs, stream)

    def framework(self, pool, name):
        return pool.new_framework(name or "")

    def pin(self, framework, nbytes):
        return framework.alloc_pinned(nbytes)

    def unpin(self, framework):
        framework.trim_pinned()

    def later(self, framework, ptr):
        framework.free_later(ptr)

    def cap(self, framework, nbytes):
        framework.set_limit(nbytes)

    def capture(self, framework):
        framework.begin_capture()

    def captured(self, framework):
        framework.end_capture()

    def alloc(self, owner, count, *options):
        match owner:
            case gpupool.Scope():
                return owner.alloc(count, DTYPE, memory=options[0])
            case gpupool.Arena():
                return owner.alloc(count, DTYPE, access=options[0])
        return owner.alloc(count, DTYPE, options[0], memory=options[1])

    def wrap(self, pool, ptr, count, stream):
        owner = Owner()
        weakref.finalize(owner, self._count)
        return pool.wrap(ptr, count, DTYPE, stream, owner=owner)

    def upload(self, buffer, stream, offset, *values):
        buffer.upload(array("I", values), stream, offset)

    def download(self, buffer, offset, count):
        return buffer.download(offset=offset, count=count).tolist()

    def fill(self, buffer, stream, value, *span):
        (buffer.fill_range if span else buffer.fill)(value, stream, *span)

    def copy(self, buffer, stream, source, *span):
        (buffer.copy_range if span else buffer.copy_from)(source, stream, *span)

    def read(self, target, stream):
        return target.read(stream) if stream else target.read_blocking()

    def write(self, target, stream):
        return target.write(stream) if stream else target.write_blocking()

    def consume(self, buffer, stream):
        return buffer.into_read(stream) if stream else buffer.into_read_blocking()

    def guard(self, stream, *words):
        guard = stream.guard(*(USES[how](buffer) for how, buffer in pairs(words)))
        return [guard, *guard.ptrs]

    def release(self, guard, fence):
        if fence:
            guard.release_at(fence)
        else:
            guard.release_synchronized()

    def peek(self, guard, count):
        return guard.host.tolist()[:count]

    def poke(self, guard, *values):
        guard.host[: len(values)] = array("I", values)

    def split(self, owner, *words):
        if isinstance(owner, gpupool.Buffer):
            return owner.partition(ranges(words))
        count, stream, memory, *spans = words
        return owner.alloc_partitioned(count, ranges(spans), DTYPE, stream, memory=memory)

    def get(self, owner, key):
        return owner.get(key) if isinstance(owner, gpupool.Arena) else owner[key]

    def shares(self, buffer, other):
        return buffer.shares_allocation(other)

    def scope(self, owner, *stream):
        return owner.scope(*stream)

    def arena(self, pool, nbytes, memory):
        return pool.arena(nbytes, memory=memory)

    def defrag(self, arena, stream):
        arena.defrag(stream)

    def resize(self, arena, stream, nbytes):
        arena.resize(nbytes, stream)

    def stage(self, pool, stream, mapped):
        return pool.stage(stream, bool(mapped))

    def put(self, transaction, align, *values):
        return transaction.put(array("I", values), align)

    def claim(self, transaction, align, *values):
        staged = transaction.alloc(len(values), DTYPE, align)
        staged.host[:] = array("I", values)
        return staged.device

    def flush(self, transaction):
        transaction.flush()

    def module(self, pool, name):
        return pool.load_module((self._directory / name).read_text())

    def kernel(self, module, name):
        return module.kernel(name)

    def launch(self, kernel, stream, grid, block, *words):
        kinds = {**USES, "int": int, "float": float}
        kernel.launch(stream, grid, block, *(kinds[kind](value) for kind, value in pairs(words)))

    def export(self, guard, consumer):
        return guard.export_to_host() if consumer is None else guard.export(consumer)

    def size(self, text):
        return gpupool.parse_size(text)

    def label(self, scope, text):
        scope.set_label(text)

    def report(self, pool, text):
        return text in pool.report()

    def available(self, pool):
        return pool.available()

    def record(self, pool):
        self._recording = tempfile.NamedTemporaryFile()  # noqa: SIM115 - `recorded` closes it
        pool.start_recording(self._recording.name)

    def recorded(self, pool):
        with self._recording as file:
            pool.stop_recording()
            return len(file.readlines())

    def check(self, a, how, b):
        assert OPERATORS[how](a, b), f"they are {a} and {b}"
