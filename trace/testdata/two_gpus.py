# ruff: noqa: C408
"""Writes two_gpus.pickle, a made-up history in the layout of a PyTorch 2.11 memory snapshot."""

import pickle
from pathlib import Path

MIB = 1 << 20
BASE = 0x7F00_0000_0000

NATIVE = {"filename": "??", "line": 0, "name": "at::native::empty_cuda(c10::ArrayRef<long>)"}
TORCH = {"filename": "/env/site-packages/torch/nn/modules/linear.py", "line": 134, "name": "run"}
LIBRARY = {"filename": "/env/site-packages/timm/vit.py", "line": 80, "name": "attend"}
INNER = {"filename": "/home/me/model.py", "line": 12, "name": "forward"}
OUTER = {"filename": "/home/me/train.py", "line": 40, "name": "<module>"}
# PyTorch shares both frames and whole stacks between entries.
USER_STACK = [NATIVE, TORCH, LIBRARY, INNER, OUTER]


def entry(action, at_mib, mib, frames=USER_STACK, stream=0):
    addr, size = BASE + at_mib * MIB, mib * MIB
    return dict(action=action, addr=addr, size=size, stream=stream, time_us=1, frames=frames)


def block(at_mib, mib, state, frames):
    addr, size = BASE + at_mib * MIB, mib * MIB
    return dict(address=addr, size=size, requested_size=size - 8, state=state, frames=frames)


def segment(device, at_mib, *blocks):
    return {
        "device": device,
        "address": BASE + at_mib * MIB,
        "total_size": sum(b["size"] for b in blocks),
        "stream": 0,
        "segment_pool_id": (0, 0),
        "is_expandable": device == 2,
        "blocks": list(blocks),
    }


snapshot = {
    "segments": [
        segment(0, 0, block(0, 4, "active_allocated", []), block(4, 16, "inactive", [])),
        segment(2, 0, block(0, 2, "active_pending_free", USER_STACK), block(2, 18, "inactive", [])),
    ],
    "device_traces": [
        [
            entry("free_requested", 4, 10),
            entry("segment_alloc", 100, 64),
            entry("alloc", 100, 50, stream=0x55D0),
            entry("free_completed", 4, 10),
            entry("alloc", 4, 6, [NATIVE, TORCH, LIBRARY]),
            entry("free_requested", 100, 50, stream=0x55D0),
            entry("free_completed", 100, 50, stream=0x55D0),
            entry("segment_free", 100, 64),
            dict(action="oom", device_free=MIB, size=1 << 40, stream=0, frames=USER_STACK),
            entry("free_requested", 4, 6),
            entry("free_completed", 4, 6),
            entry("snapshot", 0, 0),
        ],
        [],
        [
            entry("segment_map", 0, 40),
            entry("alloc", 0, 2),
            entry("alloc", 2, 30, [NATIVE]),
            entry("free_requested", 2, 30),
            entry("free_completed", 2, 30),
            entry("segment_unmap", 20, 20),
            entry("free_requested", 0, 2),
        ],
    ],
    "allocator_settings": {"garbage_collection_threshold": 0.0, "max_split_size": -1},
    "external_annotations": [],
}
Path(__file__).with_suffix(".pickle").write_bytes(pickle.dumps(snapshot, protocol=4))
