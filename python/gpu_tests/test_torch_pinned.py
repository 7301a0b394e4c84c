import gc
import multiprocessing

import pytest

from gpu_tests import libcuda

MIB = 1 << 20
SIZES = 1024, 8 * MIB  # the adapter keeps a small block itself


def pinned(torch, nbytes, value=None):
    tensor = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    return tensor if value is None else tensor.fill_(value)


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def late_copies(torch, stalls, stream, view=lambda tensor: tensor):
    """Drops a tensor that a stalled stream has yet to upload, and overwrites what comes next."""
    outs = [torch.empty(len(view(pinned(torch, n))), dtype=torch.uint8, device=0) for n in SIZES]
    # So that nothing is pinned under the stall.
    spares = [pinned(torch, nbytes) for nbytes in SIZES * 6]
    del spares
    for value, stall in enumerate(stalls, 1):
        others = []
        with stall(stream.cuda_stream), torch.cuda.stream(stream):
            for nbytes, out in zip(SIZES, outs, strict=True):
                out.copy_(view(pinned(torch, nbytes, value)), non_blocking=True)
                others += [pinned(torch, nbytes, 9) for _ in range(4)]
        stream.synchronize()
        assert all(holds(out, value) for out in outs)


def test_pinned_tensors_are_the_pools_at_their_own_size(torch, pool):
    tensor = torch.ones(65 * MIB, dtype=torch.uint8).pin_memory()
    assert tensor.is_pinned() and tensor[-1:].is_pinned()
    assert tensor.pin_memory().data_ptr() == tensor.data_ptr()
    assert tensor.data_ptr() % 4096 == 0
    assert pool.stats().pinned_live_bytes == 65 * MIB
    assert pool.stats().pinned_bytes < 72 * MIB
    assert holds(tensor.cuda(non_blocking=True), 1)

    assert pinned(torch, 1).is_pinned()
    assert pinned(torch, 0).cuda(non_blocking=True).numel() == 0
    assert holds(torch.ones(MIB, dtype=torch.uint8).cuda(non_blocking=True), 1)  # not pinned


@pytest.mark.parametrize("kind", ["default", "side", "external"])
def test_a_dropped_tensor_waits_for_its_upload(torch, stalls, kind):
    torch.empty(1, device="cuda")
    stream = {
        "default": torch.cuda.current_stream,
        "side": torch.cuda.Stream,
        "external": lambda: torch.cuda.ExternalStream(libcuda.new_stream()),
    }[kind]()
    late_copies(torch, stalls, stream)


def test_a_slice_is_followed_to_its_block(torch, stalls):
    late_copies(torch, stalls, torch.cuda.Stream(), lambda tensor: tensor[100:])


def test_a_tensor_over_the_same_memory_is_followed_too(torch, stalls):
    late_copies(torch, stalls, torch.cuda.Stream(), lambda tensor: torch.from_numpy(tensor.numpy()))


def test_a_dropped_tensor_waits_for_its_download(torch, stalls):
    source, side = pinned(torch, 8 * MIB, 7).cuda(), torch.cuda.Stream()
    spares = [pinned(torch, 8 * MIB) for _ in range(6)]
    del spares
    for stall in stalls:
        others = []
        with stall(side.cuda_stream), torch.cuda.stream(side):
            assert source.to("cpu", non_blocking=True).is_pinned()
            others += [pinned(torch, 8 * MIB, 9) for _ in range(4)]
        side.synchronize()
        assert all(holds(other, 9) for other in others)


def test_what_is_held_follows_a_growing_tensor(torch):
    for mebibytes in range(100, 201, 4):
        pinned(torch, mebibytes * MIB).cuda(non_blocking=True)
        torch.cuda.synchronize()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= (220 + 64) * MIB


def test_statistics_and_emptying(torch, pool):
    torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    kept = pinned(torch, 48 * MIB)
    pinned(torch, 96 * MIB).cuda(non_blocking=True)
    torch._C._host_emptyCache()
    stats = torch.cuda.host_memory_stats()
    assert stats["active_requests.current"] == 1
    assert (stats["active_bytes.current"], stats["active_bytes.peak"]) == (48 * MIB, 144 * MIB)
    assert stats["allocated_bytes.current"] == pool.stats().pinned_bytes < 96 * MIB
    assert stats["allocated_bytes.peak"] >= 144 * MIB
    assert torch.cuda.memory_reserved() >= 64 * MIB

    del kept
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    assert not any(torch.cuda.host_memory_stats().values())


def test_running_out_is_an_error_that_pytorch_survives(torch):
    with pytest.raises(torch.AcceleratorError, match=r"out of memory.*Tried to pin.*gpupool"):
        pinned(torch, 1 << 45)
    assert holds(pinned(torch, MIB, 3).cuda(non_blocking=True), 3)


def test_a_graph_keeps_the_pinned_tensors_that_it_copies(torch):
    outs = [torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in range(2)]
    older, graph = [pinned(torch, MIB, 1)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs[0].copy_(older.pop(), non_blocking=True)
        outs[1].copy_(pinned(torch, MIB, 2), non_blocking=True)
    torch._C._host_emptyCache()
    others = [pinned(torch, MIB, 9) for _ in range(8)]
    graph.replay()
    assert holds(outs[0], 1) and holds(outs[1], 2)
    assert all(holds(other, 9) for other in others)


def test_a_loader_pins_on_its_thread_and_its_workers_read_and_drop_what_they_inherit(torch, pool):
    inherited = [pinned(torch, nbytes, 5) for nbytes in SIZES]
    inherited[1].cuda(non_blocking=True)
    torch.cuda.synchronize()

    def drop_tensors(_worker):
        assert all(holds(tensor, 5) for tensor in inherited)
        inherited.clear()
        gc.collect()

    loader = torch.utils.data.DataLoader(
        [torch.full((MIB + 4099 * n,), n, dtype=torch.uint8) for n in range(40)],
        batch_size=None,
        num_workers=2,
        pin_memory=True,
        worker_init_fn=drop_tensors,
        multiprocessing_context=multiprocessing.get_context("fork"),
        timeout=30,
    )
    uploads = []
    for batch in loader:
        assert batch.is_pinned()
        assert pool.stats().pinned_live_bytes >= sum(SIZES) + len(batch)
        uploads.append(batch.cuda(non_blocking=True))
    assert [holds(upload, n) for n, upload in enumerate(uploads)] == [True] * 40
    assert all(holds(tensor.cuda(), 5) for tensor in inherited)


def test_pinning_starts_no_other_device_and_serves_them_all(torch, python):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    python("""
        import threading, gpupool.torch, torch
        gpupool.torch.install()
        torch.cuda.set_device(1)
        torch.empty(1, device="cuda")
        made = []
        thread = threading.Thread(target=lambda: made.append(torch.ones(1 << 22).pin_memory()))
        thread.start()
        thread.join()
        assert not torch._C._cuda_hasPrimaryContext(0)
        assert gpupool.default_pool("cuda:1").stats().pinned_live_bytes == 1 << 24
        assert made[0].to(0, non_blocking=True).cpu().all()
    """)
