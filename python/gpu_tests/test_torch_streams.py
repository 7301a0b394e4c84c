import copy
from concurrent.futures import ThreadPoolExecutor

from gpu_tests import libcuda

COUNT = 1 << 22


def span(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


def overlap(a, b):
    return a[0] < b[1] and b[0] < a[1]


def test_record_stream_keeps_memory_from_its_next_owner(torch, stalls):
    side, out = torch.cuda.Stream(), torch.empty(COUNT, device="cuda")
    for stall in stalls:
        x = torch.full_like(out, 1)
        side.wait_stream(torch.cuda.current_stream())
        with stall(side.cuda_stream) as stalled:
            with torch.cuda.stream(side):
                out.copy_(x)
            x.record_stream(side)
            freed = span(x)
            del x
            others = [torch.full_like(out, 2) for _ in range(4)]
            assert not (stalled and any(overlap(freed, span(other)) for other in others))
        side.synchronize()
        assert (out == 1).all()


def test_record_stream_takes_memory_that_is_not_the_pools(torch, pool):
    side = torch.cuda.Stream()
    for tensor in torch.empty(0, device="cuda"), torch.from_dlpack(pool.alloc(16)):
        tensor.record_stream(side)
    del tensor
    assert pool.stats().live_bytes == 0


def test_a_side_stream_reuses_its_memory_and_no_other_does(torch, stalls):
    side = torch.cuda.Stream()
    for stall in stalls:
        with stall(side.cuda_stream) as stalled:
            with torch.cuda.stream(side):
                freed = {span(torch.ones(COUNT, device="cuda")) for _ in range(50)}
            other = torch.zeros(COUNT, device="cuda")
            assert len(freed) < 10
            assert not (stalled and any(overlap(each, span(other)) for each in freed))
        side.synchronize()
        assert (other == 0).all()


def test_tensors_outlive_an_external_stream_whose_handle_is_reused(torch, stalls, pool):
    torch.zeros(1, device="cuda")
    for stall in stalls:
        old = libcuda.new_stream()
        with stall(old) as stalled:
            with torch.cuda.stream(torch.cuda.ExternalStream(old)):
                freed = {span(torch.ones(COUNT, device="cuda")) for _ in range(50)}
                assert len(freed) < 10
                kept = [torch.ones(COUNT, device="cuda") for _ in range(2)]
            freed.update(map(span, kept))
            libcuda.destroy_stream(old)
            kept.pop()
            with torch.cuda.stream(torch.cuda.ExternalStream(libcuda.new_stream())):
                kept.pop()
                others = [torch.zeros(COUNT, device="cuda") for _ in range(4)]
            assert not (stalled and any(overlap(a, span(b)) for a in freed for b in others))
        torch.cuda.synchronize()
        assert not torch.stack(others).any()
    del others
    torch.cuda.empty_cache()
    assert pool.stats().reserved_bytes == 0


def test_backward_passes_from_several_threads_and_streams(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(512, 2048), nn.Tanh(), nn.Linear(2048, 512)).cuda()
    x = torch.randn(1024, 512, device="cuda")
    torch.cuda.synchronize()

    def gradient(stream):
        with torch.cuda.stream(stream):
            mine = copy.deepcopy(model)
            for _ in range(20):
                mine(x).square().mean().backward()
            return mine[0].weight.grad.cpu()

    expected = gradient(torch.cuda.current_stream())
    with ThreadPoolExecutor(4) as threads:
        for got in threads.map(gradient, [torch.cuda.Stream() for _ in range(4)]):
            torch.testing.assert_close(got, expected)


def test_pinned_copies_that_do_not_block(torch, stalls):
    copier = torch.cuda.Stream()
    sources = [torch.full((COUNT,), float(n)).pin_memory() for n in range(4)]
    results = [torch.empty(COUNT).pin_memory() for _ in sources]
    for factor, stall in enumerate(stalls, 2):
        with stall(torch.cuda.current_stream().cuda_stream):
            for source, result in zip(sources, results, strict=True):
                with torch.cuda.stream(copier):
                    x = source.cuda(non_blocking=True)
                torch.cuda.current_stream().wait_stream(copier)
                x.record_stream(torch.cuda.current_stream())
                result.copy_(x * factor, non_blocking=True)
                del x
        torch.cuda.synchronize()
        assert all((result == factor * n).all() for n, result in enumerate(results))


def test_tensors_on_the_per_thread_stream(torch, pool):
    side, per_thread = torch.cuda.Stream(), torch.cuda.ExternalStream(2)
    with torch.cuda.stream(side):
        used = torch.empty(COUNT, device="cuda")
    used.record_stream(per_thread)
    with torch.cuda.stream(per_thread):
        made = torch.empty(COUNT, device="cuda")
    assert pool.stats().live_bytes == used.nbytes + made.nbytes
    del used, made
    assert pool.stats().live_bytes == 0


def test_a_tensor_that_dies_in_a_host_function_is_not_lost(torch, pool):
    stream = pool.new_stream()
    for later_call in torch.cuda.empty_cache, lambda: torch.empty(1, device="cuda"):
        tensors = [torch.empty(COUNT, device="cuda")]
        stream.enqueue(tensors.clear)
        stream.synchronize()
        later_call()
        assert (tensors, torch.cuda.memory_allocated(), pool.stats().live_bytes) == ([], 0, 0)


def test_fsdp2_reserves_about_what_it_does_under_stock(python, tmp_path):
    script = tmp_path / "fsdp2.py"
    script.write_text("""
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
mesh = init_device_mesh("cuda", (8,))
layers = (nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(24))
model = fully_shard(nn.Sequential(*(fully_shard(each, mesh=mesh) for each in layers)), mesh=mesh)
for _ in range(3):
    torch.cuda._sleep(500_000_000)  # The host runs a whole step ahead.
    model(torch.ones(64, 4096, device="cuda")).sum().backward()
    model.zero_grad()
    torch.cuda.synchronize()
print(torch.cuda.max_memory_reserved() >> 20)
""")
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(python, *way, script) for way in [["-u"], ["-m", "gpupool", "run"]]]
    stock_mib, ours_mib = (int(run.result().split()[-1]) for run in runs)
    assert ours_mib <= 1.25 * stock_mib
