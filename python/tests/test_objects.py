"""What the native module and the Python source must each get right."""

import gc
import inspect
import os
import re
import weakref

import pytest

import gpupool


def test_the_chosen_binding_supplies_the_methods(pool):
    binding = os.environ.get("GPUPOOL_BINDING") or pytest.skip("needs GPUPOOL_BINDING")
    assert inspect.isbuiltin(pool.alloc_raw) == (binding == "native")


def test_every_generated_converter_is_used():
    calls, api = inspect.getsource(gpupool._calls), inspect.getsource(gpupool._api)
    for name in re.findall(r"def (_(?:to|from)_\w+)", calls):
        assert len(re.findall(rf"\b{name}\b", calls)) > 1, name
    for name, record in vars(gpupool._api).items():
        for converter in {"_lift", "_lower"}.intersection(dir(record)):
            assert f"{name}.{converter}(" in api


def test_methods_keep_their_signatures_and_docs(pool):
    parameters = inspect.signature(pool.alloc_raw_aligned).parameters.values()
    assert [(p.name, p.default) for p in parameters] == [
        ("nbytes", inspect.Parameter.empty),
        ("align", 0),
        ("stream", None),
    ]
    assert inspect.getdoc(gpupool.Buffer.write).startswith("Lets the stream read and write")
    assert inspect.getdoc(gpupool.Guard.nbytes).startswith("The buffer's size")


def test_arguments_by_name(pool, stream):
    ptr = pool.alloc_raw_aligned(stream=stream, align=1 << 16, nbytes=1)
    assert ptr % (1 << 16) == 0
    for call, message in [
        (lambda: pool.free_raw(), "missing.*'ptr'"),
        (lambda: pool.free_raw(stream=stream), "missing.*'ptr'"),
        (lambda: pool.free_raw(ptr, stream, 0), "positional arguments but"),
        (lambda: pool.free_raw(ptr, ptr=ptr), "multiple values for argument 'ptr'"),
        (lambda: pool.free_raw(ptr, steam=stream), "unexpected keyword argument 'steam'"),
        (lambda: pool.alloc_raw_aligned(1, None), "align must be an integer"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    pool.free_raw(ptr=ptr)
    assert pool.stats().live_bytes == 0


@pytest.mark.parametrize("memory", ["", "pinned\0", 1, []])
def test_an_unknown_member_lists_the_choices(pool, memory):
    with pytest.raises(gpupool.InvalidArgumentError, match=r"one of 'device', 'pinned'$"):
        pool.alloc(1, memory=memory)


def test_a_with_block_ends_in_a_subclasss_close(device):
    class Noting(gpupool.Pool):
        def close(self):
            self.closed = True
            super().close()
            return True  # which must not swallow the exception

    with pytest.raises(KeyError), Noting(device) as pool:
        raise KeyError
    assert pool.closed


def test_an_object_may_die_while_an_exception_is_under_way(pool):
    with pytest.raises(ZeroDivisionError):
        _ = [pool.alloc(256), 1 / 0]
    assert pool.stats().live_bytes == 0


def test_a_cycle_through_a_parent_is_collected(pool, stream):
    buf = pool.alloc(256)
    buf.guard, alive = buf.write(stream), weakref.ref(buf)
    del buf
    gc.collect()
    assert alive() is None and pool.stats().live_bytes == 0


def test_ending_an_object_lets_go_of_its_parents(pool, stream):
    buf = pool.alloc(256)
    guard, alive = stream.guard(gpupool.read(buf)), weakref.ref(buf)
    del buf
    assert alive() is not None
    guard.release()
    assert alive() is None


CHILDREN = {
    "part": (lambda pool: pool.alloc(8), lambda buf: buf.partition([range(4)])[0]),
    "part of a sub-buffer": (
        lambda pool: pool.arena(1024).alloc(8),
        lambda buf: buf.partition([range(4)])[0],
    ),
    "part of a temporary": (
        lambda pool: pool.scope(pool.new_stream()).alloc(8),
        lambda buf: buf.partition([range(4)])[0],
    ),
    "part of a whole": (lambda pool: pool.alloc_partitioned(8, [range(8)]), lambda whole: whole[0]),
    "sub-buffer": (lambda pool: pool.arena(1024), lambda arena: arena.alloc(8)),
    "fence": (lambda pool: pool.new_stream(), lambda stream: stream.fence()),
    "guard": (lambda pool: pool.alloc(8), lambda buf: buf.read_blocking()),
    "owning guard": (lambda pool: pool.alloc(8), lambda buf: buf.into_read_blocking()),
    "guard of none": (lambda pool: pool.new_stream(), lambda stream: stream.guard()),
    "export": (lambda pool: pool.alloc(8).read_blocking(), lambda guard: guard.export_to_host()),
    "pool from info": (lambda pool: pool.alloc(8), lambda buf: buf.info().pool),
}


@pytest.mark.parametrize("kind", CHILDREN)
def test_a_child_keeps_what_its_closed_parent_kept(kind):
    make_parent, make_child = CHILDREN[kind]
    pool = gpupool.Pool("host")
    alive = weakref.ref(pool)
    with make_parent(pool) as parent:
        del pool
        child = make_child(parent)
    del parent
    assert alive() is not None
    if kind.startswith("part") and kind != "part of a whole":
        alive().trim()  # carries out whatever has been discarded
        assert len(child.download()) == 4
    del child
    assert alive() is None


def test_a_guard_keeps_what_its_closed_stream_kept(pool):
    class Foreign:
        pass

    with pool.new_stream() as stream:
        stream._parents += (Foreign(),)  # as wrap_stream does, which needs CUDA
        alive = weakref.ref(stream._parents[-1])
        guard = pool.alloc(8).read(stream)
    assert alive() is not None
    guard.release()
    assert alive() is None


def test_a_shape_is_checked_even_if_an_equal_one_was_good(pool):
    for good, bad in (2, 2.0), ((2, 3), (2, 3.0)):
        pool.alloc(good)
        with pytest.raises(TypeError, match="shape must be"):
            pool.alloc(bad)


def test_an_arena_finds_its_buffers_and_forgets_the_dead(pool):
    with pool.arena("1MiB") as arena:
        kept = arena.alloc((2, 3), "int16")
        for _ in range(1000):
            arena.alloc(1).close()
        assert arena.get(kept.info().id) is kept
        assert len(arena._buffers) < 100


def test_a_buffer_whose_object_is_gone_has_opaque_elements(pool, stream):
    with pool.arena(1024) as arena:
        buf = arena.alloc(2, "int32")
        buf._owned, id = False, buf.info().id
        del buf
        found = arena.get(id)
        found.upload(b"abcdefgh", stream)
        assert (found.dtype, found.shape) == ("V4", (2,))


def test_sizes_as_text(device):
    with gpupool.Pool(device, limit="64MiB", staging_limit="1 MiB") as pool:
        stream = pool.new_stream()
        assert pool.info().limit == 64 << 20
        with pool.stage(stream) as tx, pytest.raises(gpupool.OutOfMemoryError):
            tx.alloc(2 << 20)
        pool.set_limit("8GiB")
        assert pool.info().limit == 8 << 30
        arena = pool.arena(nbytes="4KiB")
        assert arena.info().capacity_bytes == 4096
        arena.resize("1KiB", stream)
        assert arena.info().capacity_bytes == 1024
        for call, name in [
            (lambda text: gpupool.Pool(device, limit=text), "limit"),
            (lambda text: gpupool.Pool(device, staging_limit=text), "staging_limit"),
            (pool.set_limit, "nbytes"),
            (pool.arena, "nbytes"),
        ]:
            with pytest.raises(gpupool.InvalidArgumentError, match=f"^{name}: .*8 gigs"):
                call("8 gigs")


def test_a_scopes_label_names_its_temporaries(pool, stream):
    with pool.scope(stream, label="attention") as outer, outer.scope(label="softmax") as inner:
        kept = outer.alloc(256), inner.alloc(256)
        assert "attention" in pool.report() and "softmax" in pool.report()
        del kept
