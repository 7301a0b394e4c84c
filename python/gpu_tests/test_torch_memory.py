import pytest

MIB = 1 << 20


def take(torch, mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def cap(torch, mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])


def test_statistics(torch, pool):
    cuda = torch.cuda
    assert (cuda.get_allocator_backend(), cuda.memory_allocated()) == ("gpupool", 0)
    small, large = torch.empty(1, device="cuda"), take(torch, 100)
    assert cuda.memory_allocated() == 100 * MIB + 512 == pool.stats().live_bytes
    assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    assert cuda.memory_reserved() == pool.stats().reserved_bytes >= cuda.memory_allocated()
    assert {s["address"] for s in cuda.memory_snapshot()} == {small.data_ptr(), large.data_ptr()}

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


def test_the_profiler_sees_allocations_and_the_history_says_what_it_misses(torch, capfd, recwarn):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = take(torch, 4)
    assert max(event.device_memory_usage for event in profile.events()) == kept.nbytes

    torch.cuda.memory._record_memory_history(stacks="python")
    assert "GPUPOOL_TRACE" in capfd.readouterr().err + "".join(str(w.message) for w in recwarn)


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
