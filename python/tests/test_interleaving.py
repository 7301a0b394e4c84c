"""Another thread or a signal handler cuts in, at each point where the interpreter lets it."""

import contextlib
import itertools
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
