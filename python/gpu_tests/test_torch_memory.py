import json
import pickle
import re
import subprocess
from pathlib import Path

import pytest

MIB = 1 << 20


def take(torch, mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def cap(torch, mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])


def live_blocks(segments):
    blocks = [block for segment in segments for block in segment["blocks"]]
    return {block["address"]: block for block in blocks if block["state"] == "active_allocated"}


def callers(entry):
    return [frame["name"] for frame in entry["frames"]]


def test_statistics(torch, pool):
    cuda = torch.cuda
    assert (cuda.get_allocator_backend(), cuda.memory_allocated()) == ("gpupool", 0)
    small, large = torch.empty(1, device="cuda"), take(torch, 100)
    assert cuda.memory_allocated() == 100 * MIB + 512 == pool.stats().live_bytes
    assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    assert cuda.memory_reserved() == pool.stats().reserved_bytes >= cuda.memory_allocated()
    segments = cuda.memory_snapshot()
    assert live_blocks(segments).keys() == {small.data_ptr(), large.data_ptr()}
    assert sum(segment["total_size"] for segment in segments) == cuda.memory_reserved()

    del large
    stats = cuda.memory_stats()
    assert [stats[f"allocation.all.{n}"] for n in ("current", "peak", "freed")] == [1, 2, 1]
    assert stats["requested_bytes.small_pool.current"] == 4
    assert cuda.max_memory_allocated() == 100 * MIB + 512
    assert "Allocated memory" in cuda.memory_summary()

    cuda.empty_cache()
    assert cuda.memory_reserved() <= 32 * MIB < cuda.max_memory_reserved()
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    assert cuda.max_memory_allocated() == 512
    assert cuda.max_memory_reserved() == cuda.memory_reserved()
    assert cuda.memory_stats()["allocation.all.freed"] == 0


def test_raw_allocations(torch, pool):
    for stream in None, torch.cuda.Stream():
        ptr = torch.cuda.caching_allocator_alloc(MIB, stream=stream)
        assert pool.stats().live_bytes == MIB
        torch.cuda.caching_allocator_delete(ptr)
        assert pool.stats().live_bytes == 0


def test_the_profiler_sees_allocations(torch):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = take(torch, 4)
    assert max(event.device_memory_usage for event in profile.events()) == kept.nbytes


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_the_history_has_stacks_for_the_pool_and_private_pools(torch, stacks):
    def take_privately():
        with torch.cuda.use_mem_pool(private):
            return take(torch, 2)

    torch.cuda.init()
    memory, private = torch.cuda.memory, torch.cuda.MemPool()
    memory._record_memory_history(stacks=stacks, global_record_annotations=True)
    memory._set_memory_metadata("step 7")
    with torch.profiler.record_function("forward"):
        kept = [take(torch, 1), take_privately(), take(torch, 3)]
    del kept[0]
    snapshot = memory._snapshot()

    events = [e for e in snapshot["device_traces"][0] if not e["action"].startswith("segment")]
    assert [(event["action"], event["size"] // MIB) for event in events] == [
        *(("alloc", 1), ("alloc", 2), ("alloc", 3)),
        *(("free_requested", 1), ("free_completed", 1)),
    ]
    assert ["take" in callers(event) for event in events] == [True] * 3 + [False] * 2
    assert ["take_privately" in callers(event) for event in events[:3]] == [False, True, False]
    assert any("empty_cuda" in name for name in callers(events[0])) == (stacks == "all")
    assert {event["user_metadata"] for event in events} == {"step 7"}
    start, end = (note["time_us"] for note in snapshot["external_annotations"])
    assert all(start - 1000 < event["time_us"] < end + 1000 for event in events[:3])
    blocks = live_blocks(snapshot["segments"])
    assert all("take" in callers(blocks[tensor.data_ptr()]) for tensor in kept)

    memory._record_memory_history(None)
    take(torch, 1)
    assert memory._snapshot()["device_traces"][0] == []


def test_a_snapshot_of_running_out_opens_in_both_viewers(torch, tmp_path):
    from torch.cuda import _memory_viz

    def take_activations():
        return [take(torch, 40) for _ in range(3)]

    cap(torch, 256)
    kept = [take(torch, 10)]
    torch.cuda.memory._record_memory_history(stacks="python")
    take_activations()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        kept += take_activations()
    with pytest.raises(torch.OutOfMemoryError, match=r"130.00 MiB is allocated by PyTorch"):
        take(torch, 200)
    path = tmp_path / "snapshot.pickle"
    torch.cuda.memory._dump_snapshot(str(path))

    snapshot = pickle.loads(path.read_bytes())
    assert "raise OutOfMemoryError # 200.0MiB requested" in _memory_viz.trace(snapshot)
    summary = _memory_viz.segsum(snapshot)
    assert f"total_reserved: {torch.cuda.memory_reserved() / MIB:.1f}MiB" in summary
    assert "total_allocated: 130.0MiB" in summary
    for flame_graph in _memory_viz.memory, _memory_viz.segments:
        assert "take_activations" in flame_graph(snapshot, format_flamegraph=str)

    def command_line(*arguments):
        program = Path(__file__).parents[2] / "build/gpupool"
        return subprocess.check_output([program, *arguments], text=True)

    assert re.search(r"test_torch_memory.py:\d+ take", command_line("view", path, "--output=-"))
    replayed = json.loads(command_line("replay", path, "--device=host", "--json"))
    assert (replayed["events"], replayed["streams"], replayed["failed_requests"]) == (10, 2, 1)
    assert replayed["peak_live_bytes"] == torch.cuda.max_memory_allocated()
    assert replayed["pytorch"]["peak_reserved_bytes"] == torch.cuda.max_memory_reserved()


def test_running_out_is_caught_and_recovered_from(torch):
    cap(torch, 256)
    assert 0 < torch.cuda.get_per_process_memory_fraction() < 1
    sizes = []
    torch._C._cuda_attach_out_of_memory_observer(lambda _, size, *rest: sizes.append(size))
    held = take(torch, 200).fill_(3)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\..*gpupool"):
        take(torch, 100)
    assert (sizes, torch.cuda.memory_stats()["num_ooms"]) == ([100 * MIB], 1)
    assert held[-1].item() == 3
    del held
    held = take(torch, 240)
    assert held.nbytes <= torch.cuda.max_memory_reserved() <= 256 * MIB

    cap(torch, 64)
    with pytest.raises(torch.OutOfMemoryError):
        take(torch, 100)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert take(torch, 512).fill_(1)[-1].item() == 1
    for mib in 1 << 20, 1 << 42:
        with pytest.raises(torch.OutOfMemoryError):
            take(torch, mib)


def test_cudnn_benchmark(torch):
    cap(torch, 4096)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    x, kernel = torch.randn(4, 16, 32, 32), torch.randn(16, 16, 3, 3, requires_grad=True)

    def gradient(device):
        y = torch.nn.functional.conv2d(x.to(device), kernel.to(device))
        return torch.autograd.grad(y.square().mean(), kernel)

    torch.testing.assert_close(gradient("cuda"), gradient("cpu"), rtol=1e-3, atol=1e-3)


def test_graphs_share_a_pool(torch):
    x, graphs = torch.ones(8 * MIB, device="cuda"), [torch.cuda.CUDAGraph() for _ in range(2)]
    (x * 2 + 1).sum()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graphs[0]):
        scratch = x * 2
        y, first_address = scratch + 1, scratch.data_ptr()
        del scratch
    with torch.cuda.graph(graphs[1], pool=graphs[0].pool()):
        z = y * 10
    assert z.data_ptr() == first_address
    assert 0 <= torch.cuda.memory_allocated() - before - 2 * x.nbytes < MIB

    for value in 1, 5:
        x.fill_(value)
        bystander = torch.zeros_like(x)
        graphs[0].replay()
        graphs[1].replay()
        assert (z == (2 * value + 1) * 10).all()
        assert not bystander.any()
    del x, y, z, bystander, graphs
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 32 * MIB


def test_a_capture_survives_frees_and_other_streams(torch, pool):
    capturing, other, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = torch.ones(MIB, device="cuda")
    with torch.cuda.stream(capturing):
        doomed = [take(torch, 16)]
    doomed.append(take(torch, 16))
    doomed[-1].record_stream(other)
    streamless = pool.alloc_raw(16 * MIB)
    with torch.cuda.graph(graph, stream=capturing):
        y = x + 1
        y.record_stream(other)
        doomed.clear()
        pool.free_raw(streamless)
        with torch.cuda.stream(other):
            bystander = take(torch, 256)
        y *= 3
    bystander.zero_()
    graph.replay()
    assert (y == 6).all()
    assert not bystander.any()


def test_a_program_goes_on_after_a_failed_capture(torch, pool):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        doomed = take(torch, 64)
        graph.capture_begin()
        with pytest.raises(RuntimeError):
            stream.synchronize()
        del doomed
        with pytest.raises(RuntimeError):
            graph.capture_end()
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            take(torch, 64)
        torch.cuda.synchronize()
    assert pool.stats().reserved_bytes < 4 * 64 * MIB


def test_graphed_callables_train(torch):
    model, x = torch.nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda")
    graphed = torch.cuda.make_graphed_callables(model, (x.clone(),))
    graphed(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x.sum(0).expand(64, 64))


def test_the_pool_and_private_pools_make_room_for_each_other(torch, pool):
    cap(torch, 512)
    take(torch, 400)
    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        held = take(torch, 400)
    assert pool.stats().live_bytes == 0
    assert torch.cuda.memory_allocated() == torch.cuda.max_memory_allocated() == 400 * MIB
    with pytest.raises(torch.OutOfMemoryError, match="MemPools hold another"):
        take(torch, 400)
    del held, private
    assert take(torch, 400).fill_(1)[-1].item() == 1
    assert torch.cuda.memory_reserved() <= 512 * MIB
