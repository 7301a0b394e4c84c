"""Uses the binding generated from the fixture. TestFixture runs it through ctypes and natively."""

import gc
import os
import sys
import time
import weakref

import gpupool
from gpupool import Counter, Step, _calls


def raises(kind, text, call, *args):
    try:
        call(*args)
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"{call} did not raise {kind}")


def test_the_chosen_binding_is_in_use():
    gpupool.live()
    assert hasattr(_calls.live, "__code__") == (os.environ["GPUPOOL_BINDING"] == "ctypes")


def test_options_structs_and_text():
    with Counter("zä", start=3, suffix="hler", negate=True) as c:
        assert c.info() == gpupool.CounterInfo("zähler", -3, c)
    assert Counter("é" * 200).info().name == "é" * 127
    assert Counter("c", 300).repeat("ab") == "ab" * 300


def test_slices_and_several_results():
    c, three = Counter("c", 1), Counter("three", 3)
    assert c.apply_all([Step("add", 1, None)] * 100) == list(range(2, 102))
    c.apply(Step(gpupool.StepKind.TIMES, 0, three))
    assert c.divide(2) == (151.5, False)
    out = bytearray(2)
    three.shift(b"ab", out)
    assert out == b"de"


def test_durations():
    assert [Counter("c").nanoseconds(s) for s in (None, 1.5, -2)] == [-1, 1_500_000_000, 0]


def test_bad_arguments():
    c, invalid = Counter("c"), gpupool.InvalidArgumentError
    raises(invalid, "by is 4294967296", c.divide, 2**32)
    raises(invalid, "amount is", c.apply, Step("add", 2**63, None))
    raises(invalid, "'add', 'times'", c.apply, Step("minus", 1, None))
    raises(invalid, "NUL", c.repeat, "a\0")
    raises(invalid, "read-only", c.shift, b"a", b"b")
    raises(invalid, "contiguous", c.shift, memoryview(b"abcd")[::2], bytearray(2))
    raises(invalid, "fn is NULL", c.run, None)
    raises(TypeError, "by must be an integer", c.divide, 1.0)
    raises(TypeError, "keep must be a gpupool object", c.successor, 7)
    raises(TypeError, "fn must be callable", c.run, 7)


def test_a_panic_becomes_an_error():
    raises(gpupool.InternalError, "divide by zero", Counter("c").divide, 0)


def test_ownership():
    before = gpupool.live()
    first, kept = Counter("first", 5), Counter("kept")
    second = first.successor(kept)
    raises(gpupool.InvalidHandleError, "has ended", first.info)
    del first, kept
    second.info()  # its borrowed handle is dropped here
    assert (second.total, gpupool.live()) == (5, before + 2)
    del second
    assert gpupool.live() == before


def test_a_host_function_may_only_close():
    c, other = Counter("c"), Counter("other")
    seen = []

    def host():
        raises(gpupool.UnsupportedError, "inside a host function", other.info)
        other.close()
        seen.append("ran")

    c.run(host)
    assert seen == ["ran"]
    other.probe(seen.append)
    assert isinstance(seen[1], gpupool.InvalidHandleError)
    assert "has ended" in str(seen[1])


def released_after(use):
    def callback(*args):
        pass

    alive = weakref.ref(callback)
    use(callback)
    del callback
    gc.collect()
    return alive


def test_callbacks_are_released():
    c, closed = Counter("c"), Counter("closed")
    closed.close()
    assert released_after(c.run)() is None
    assert released_after(lambda fn: c.watch(fn).stop())() is None
    assert released_after(lambda fn: raises(gpupool.Error, "ended", closed.run, fn))() is None

    skipped = released_after(c.skip)
    while skipped():
        gpupool.collect()
        time.sleep(0.001)


def test_a_repeating_callback_outlives_its_dropped_handle():
    c, totals = Counter("c"), []
    c.watch(totals.append)
    c.apply_all([Step("add", 2, None)] * 2)
    assert totals == [2, 4]


def test_an_exception_in_a_callback_is_reported():
    reported = []
    sys.unraisablehook = lambda report: reported.append(report.exc_type)
    Counter("c").run(lambda: 1 / 0)
    sys.unraisablehook = sys.__unraisablehook__
    assert reported == [ZeroDivisionError]


def test_a_method_added_in_go_alone():
    assert Counter("c", 21).twice_over() == 42
    assert Counter.twice_over.__doc__ == "Doubles `Counter.total`."


for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
