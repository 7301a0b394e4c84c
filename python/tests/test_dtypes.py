"""Data keeps its values, unless one side of a copy is mere bytes."""

import ctypes
import struct

import pytest

import gpupool

FIELDS = [("id", "i4"), ("w", "f4")]
MISMATCHES = [
    (">f4", "f4"),
    (">i4", "f4"),
    ("U1", "f4"),
    ("S4", "i4"),
    ("int32", "float32"),
    ("int32", "uint32"),
    ("int8", "bool"),
    ("float32", "int8"),
    ("float32", "bool"),
    (FIELDS, FIELDS[::-1]),
    (FIELDS, [("w", "i4"), ("id", "f4")]),
    (FIELDS, "f8"),
]


@pytest.mark.parametrize(("ours", "theirs"), MISMATCHES + [pair[::-1] for pair in MISMATCHES])
def test_another_dtype_is_refused(pool, stream, np, ours, theirs):
    data = np.zeros(8 // np.dtype(theirs).itemsize, theirs)
    buf, other = pool.alloc(8 // np.dtype(ours).itemsize, ours), pool.alloc(data.shape, theirs)
    for call in [
        lambda: buf.upload(data, stream),
        lambda: buf.upload(data, stream, offset=0),
        lambda: buf.download(data),
        lambda: buf.download(data, offset=0),
        lambda: buf.copy_from(other, stream),
        lambda: buf.copy_range(other, stream, 0, 0, 1),
    ]:
        with pytest.raises(gpupool.InvalidArgumentError, match="the buffer holds"):
            call()


@pytest.mark.parametrize("dtype", ["int8", "bool", "float32", "bfloat16", ">f4", "S4", FIELDS])
def test_mere_bytes_go_with_any_dtype(pool, stream, np, dtype):
    size = pool.alloc(1, dtype).nbytes
    buf = pool.alloc(8 // size, dtype)
    for data in bytes(8), np.zeros(8, "u1"), (ctypes.c_ubyte * 8)(), (ctypes.c_char * 8)():
        buf.upload(data, stream)
    for raw in pool.alloc(8), pool.alloc(1, "V8"):
        raw.upload(buf.download(), stream)
        buf.copy_from(raw, stream)
        raw.copy_from(buf, stream)
        assert raw.download(bytearray(b"x" * 8)) == bytes(8)


@pytest.mark.parametrize("bits", ["int16", "uint16"])
def test_bfloat16_goes_with_its_bits(pool, stream, np, bits):
    floats, integers = pool.alloc(1, "bfloat16"), pool.alloc(1, bits)
    floats.upload(np.array([0x3F80], bits), stream)
    integers.copy_from(floats, stream)
    floats.copy_from(integers, stream)
    assert floats.download(np.empty(1, bits)).tolist() == integers.download().tolist() == [0x3F80]


def test_one_dtype_may_be_spelled_in_several_ways(pool, stream, np):
    padded = np.dtype({"names": ["Odd"], "formats": ["i4"], "offsets": [4], "itemsize": 16})
    for dtype, data in [
        ("int64", np.ones(2, "l")),
        ("uint64", np.ones(2, "L")),
        ("int8", (ctypes.c_int8 * 2)(1, 2)),
        ("float32", (ctypes.c_float * 2)(1, 2)),
        (">i8", (ctypes.c_int64.__ctype_be__ * 2)(1, 2)),
        ("bfloat16", np.ones(2, "uint16")),
        (FIELDS, np.frombuffer(bytes(range(17)), FIELDS, offset=1)),
        (padded, np.zeros(2, padded)),
    ]:
        buf, copy = pool.alloc(2, dtype), pool.alloc(2, dtype)
        buf.upload(data, stream)
        copy.copy_from(buf, stream)
        assert bytes(copy.download()) == bytes(memoryview(data))


@pytest.mark.parametrize("dtype", ["uint8", "V8"])
def test_python_objects_are_refused(pool, stream, np, dtype):
    buf = pool.alloc(8, dtype)
    buf.fill(b"\0", stream)
    for objects in np.empty(1, object), np.empty(1, [("x", object)]), (ctypes.py_object * 1)():
        with pytest.raises(gpupool.InvalidArgumentError, match="out holds Python objects"):
            buf.download(objects, offset=0)
        with pytest.raises(gpupool.InvalidArgumentError, match="data holds Python objects"):
            buf.upload(objects, stream, offset=0)
        with pool.stage(stream) as tx, pytest.raises(gpupool.InvalidArgumentError):
            tx.put(objects)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("S4", b"ab"), ("S4", b""), ("S4", "ab"), ("U2", "a"), (">i4", 7), (">c8", 1 + 2j)],
)
def test_a_fill_stores_the_value(pool, stream, np, dtype, value):
    buf = pool.alloc(2, dtype)
    buf.fill(value, stream)
    assert bytes(buf.download()) == np.array([value] * 2, dtype).tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("S2", b"abc"), ("S2", "abc"), ("U2", "abc"), (">i4", 1.5), ("c8", "a"), (FIELDS, [(1, 2)])],
)
def test_a_fill_cuts_nothing_to_fit(pool, stream, np, dtype, value):
    with pytest.raises(gpupool.InvalidArgumentError):
        pool.alloc(2, dtype).fill(value, stream)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000])
def test_a_bfloat16_nan_stays_one(pool, stream, bits):
    buf = pool.alloc(1, "bfloat16")
    buf.fill(*struct.unpack("f", struct.pack("I", bits)), stream)
    assert buf.download().tolist() == [bits >> 16]


def test_no_dtype_means_bytes(pool, stream):
    with pool.scope(stream) as scope, pool.arena(1024) as arena, pool.stage(stream) as tx:
        assert {owner.alloc(4, None).dtype for owner in (pool, scope, arena)} == {"uint8"}
        assert tx.alloc(4, None).host.format == "B"


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[s]", [("when", "M8[s]")]])
def test_dates_and_times_are_refused_with_a_remedy(pool, np, dtype):
    with pytest.raises(gpupool.InvalidArgumentError, match="as integers"):
        pool.alloc(1, dtype)
