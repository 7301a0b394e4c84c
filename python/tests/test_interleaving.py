"""Another thread or a signal handler cuts in, at each point where the interpreter lets it."""

import contextlib
import itertools
import signal
import sys
import threading

import pytest

import gpupool


@contextlib.contextmanager
def cutting_in(point, action):
    """Runs action at the block's point-th entry to a function or return from a built-in one.

    The list that it gives is empty afterwards if the block has fewer.
    """
    points, reached = itertools.count(), []

    def profile(frame, event, arg):
        # A native call has just run the signal handlers itself.
        if event == "c_return" and vars(gpupool._calls).get(arg.__name__) is arg:
            return
        ours = frame.f_globals["__name__"].startswith("gpupool")
        if ours and event in ("call", "c_return") and next(points) == point:
            reached.append(True)
            action()

    sys.setprofile(profile)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def is_dead(view):
    try:
        bytes(view)
    except ValueError:
        return True
    return False


class Guarded:
    def __init__(self, pool, stream):
        self.buffer = pool.alloc(4, memory="pinned")
        self.owner = self.buffer.write_blocking()
        self.end = self.owner.release

    def view(self):
        return self.owner.host

    def has_ended(self):
        with contextlib.suppress(gpupool.ConflictError), self.buffer.read_blocking():
            return True
        return False


class Staged:
    def __init__(self, pool, stream):
        self.pool, self.owner = pool, pool.stage(stream)
        self.end = self.owner.end

    def view(self):
        return self.owner.alloc(4).host

    def has_ended(self):
        self.pool.stats()  # carries out whatever has been discarded
        with contextlib.suppress(gpupool.InvalidHandleError):
            self.owner.flush()
            return False
        return True


@pytest.fixture(params=[Guarded, Staged])
def make(request, pool, stream):
    return lambda: request.param(pool, stream)


@pytest.mark.parametrize("viewed_before", [False, True])
@pytest.mark.parametrize("steps", ["view end", "end view", "view view"])
def test_no_view_outlives_its_owner(make, steps, viewed_before):
    def attempt(step):
        with contextlib.suppress(BufferError, gpupool.InvalidHandleError):
            views.append(getattr(subject, step)())

    first, second = steps.split()
    for point in itertools.count():
        subject = make()
        views = [subject.view()] if viewed_before else []
        with cutting_in(point, lambda: attempt(second)) as reached:
            attempt(first)
        if not subject.has_ended():
            subject.end()
        assert all(is_dead(view) for view in views if view is not None), point
        if not reached:
            break


def test_no_view_outlives_a_release_on_another_thread(make):
    """The native module lets other threads in only while it is in the library."""

    def look():
        for _ in range(rounds):
            turn.wait(30)
            with contextlib.suppress(gpupool.InvalidHandleError):
                views.append(subject.view())
            turn.wait(30)

    rounds, turn = 300, threading.Barrier(2)
    threading.Thread(target=look, daemon=True).start()
    for _ in range(rounds):
        subject, views = make(), []
        turn.wait(30)
        with contextlib.suppress(BufferError):
            subject.end()
        turn.wait(30)
        if not subject.has_ended():
            subject.end()
        assert all(map(is_dead, views))


def test_an_export_that_loses_to_a_release_says_so(pool):
    for point in itertools.count():
        guard = pool.alloc(4, memory="pinned").read_blocking()
        with (
            cutting_in(point, guard.release) as reached,
            contextlib.suppress(gpupool.InvalidHandleError),
        ):
            guard.__dlpack__()
        if not reached:
            break


def test_a_refused_release_leaves_the_views_open(make):
    subject = make()
    part = subject.view()[1:]
    with pytest.raises(BufferError), subject.owner:
        pass
    subject.view()[0] = 1
    del part
    assert not subject.has_ended()
    subject.end()


def test_an_exception_gets_past_the_views_that_it_holds(make):
    def fail(part):
        raise KeyboardInterrupt

    subject = make()
    with pytest.raises(KeyboardInterrupt) as raised, subject.owner:
        kept = subject.view()[1:]
        fail(subject.view()[1:])
    with pytest.raises(gpupool.InvalidHandleError):
        subject.view()
    del raised
    assert not subject.has_ended()
    del kept
    assert subject.has_ended()
    subject.end()


class Interrupt(BaseException):
    pass


def interrupt(*_):
    raise Interrupt


@contextlib.contextmanager
def signal_while_blocked(stream):
    """Stalls the stream until the block's call is in the library, and has a signal come then."""

    def send():
        entered.wait(30)
        signal.raise_signal(signal.SIGUSR1)
        go.set()

    @contextlib.contextmanager
    def blocking():
        sys.setswitchinterval(30)  # so the sender runs only once the call lets go of the GIL
        with pytest.raises(Interrupt):
            entered.set()
            yield

    entered, go = threading.Event(), threading.Event()
    interval, handler = sys.getswitchinterval(), signal.signal(signal.SIGUSR1, interrupt)
    sender = threading.Thread(target=send)
    sender.start()
    stream.enqueue(lambda: go.wait(30))
    try:
        yield blocking
    finally:
        sys.setswitchinterval(interval)
        sender.join()
        signal.signal(signal.SIGUSR1, handler)


SIZE = 48 << 20
GUARDS = {
    "read_blocking": lambda buf: buf.read_blocking(),
    "write_blocking": lambda buf: buf.write_blocking(),
    "into_read_blocking": lambda buf: buf.into_read_blocking(),
    "__dlpack__": lambda buf: buf.__dlpack__(),
}
ALLOCATIONS = {
    "alloc": lambda pool: pool.alloc(SIZE),
    "arena": lambda pool: pool.arena(SIZE),
    "alloc_partitioned": lambda pool: pool.alloc_partitioned(SIZE, [range(1)]),
    "alloc_raw": lambda pool: pool.alloc_raw(SIZE),
    "alloc_raw_aligned": lambda pool: pool.alloc_raw_aligned(SIZE, 512),
    "alloc_raw_batch": lambda pool: pool.alloc_raw_batch([1, 0, SIZE]),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_signal_during_a_blocking_guard_loses_nothing(name):
    with gpupool.Pool("host") as pool:
        stream, buf = pool.new_stream(), pool.alloc(4)
        with signal_while_blocked(stream) as blocking:
            buf.fill(1, stream)
            with blocking():
                GUARDS[name](buf)
        buf.close()
        assert pool.stats().live_bytes == 0


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_a_signal_during_a_wait_for_memory_loses_nothing(name):
    with gpupool.Pool("host", limit=64 << 20) as pool:
        stream = pool.new_stream()
        with signal_while_blocked(stream) as blocking:
            with pool.alloc(SIZE, stream=stream) as buf:
                buf.fill(1, stream)
            with blocking():
                ALLOCATIONS[name](pool)
        assert pool.stats().live_bytes == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda buf, stream: buf.write(stream),
        lambda buf, stream: buf.partition([range(2), range(2, 4)]),
        lambda buf, stream: stream.guard(gpupool.read(buf)),
        lambda buf, stream: buf.info().pool.arena(1024),
    ],
)
def test_an_exception_at_any_point_loses_nothing(pool, stream, call):
    for point in itertools.count():
        with pool.alloc(4) as buf, contextlib.suppress(Interrupt):
            with cutting_in(point, interrupt) as reached:
                made = call(buf, stream)
            del made
        assert pool.stats().live_bytes == 0, point
        if not reached:
            break
