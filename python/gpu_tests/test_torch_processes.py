import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("backend", "ranks", "wrappers"),
    [("nccl", 1, "ddp,fsdp,fsdp2"), ("gloo", 2, "ddp"), ("gloo", 2, "fsdp")],
)
def test_torchrun(torch, python, backend, ranks, wrappers):
    printed = python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "gpupool", "run"),
        *(Path(__file__).with_name("ranks.py"), backend, *wrappers.split(",")),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    for name in wrappers.split(","):
        assert printed.count(f"{name} on gpupool") == ranks


def test_forked_workers_free_the_tensors_that_they_inherit(torch):
    inherited = [torch.ones(1 << 20, device="cuda") for _ in range(4)]

    def drop_tensors(_worker):
        inherited.clear()
        gc.collect()

    loader = torch.utils.data.DataLoader(
        torch.arange(64),
        batch_size=8,
        num_workers=2,
        pin_memory=True,
        worker_init_fn=drop_tensors,
        multiprocessing_context="fork",
        timeout=30,
    )
    for _ in range(2):
        assert sum(batch.cuda(non_blocking=True).sum() for batch in loader).item() == 2016
    assert [tensor.sum().item() for tensor in inherited] == [1 << 20] * 4


def test_a_child_forked_after_install_has_a_pool_of_its_own(torch):
    def child():
        assert torch.ones(8, device="cuda").sum().item() == 8
        assert torch.cuda.get_allocator_backend() == "gpupool"

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_sharing_names_the_way_round(torch, python, tmp_path):
    with pytest.raises(RuntimeError, match=r"gpupool.*MemPool"):
        torch.ones(4, device="cuda").untyped_storage()._share_cuda_()

    script = tmp_path / "share.py"
    script.write_text("""if __name__ == "__main__":
    import torch, torch.multiprocessing as mp
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        shared = torch.ones(4, device="cuda")
    child = mp.get_context("spawn").Process(target=print, args=[shared])
    child.start()
    child.join()
    del child, shared
    torch.cuda.ipc_collect()
""")
    assert "[1., 1., 1., 1.]" in python("-m", "gpupool", "run", script)


@pytest.mark.parametrize(
    ("before", "environment", "words"),
    [
        ("torch.ones(1).cuda()", {}, "call gpupool.torch.install() first"),
        ("pass", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "remove backend"),
        ("pass", {"CXX": "no-such-compiler"}, "needs a C++ compiler"),
        ("pass", {"CXX": "g++ -Dgpupool_pool="}, "tested with PyTorch"),
    ],
    ids=["late", "other-backend", "no-compiler", "does-not-compile"],
)
def test_a_refused_install_changes_nothing(python, tmp_path, before, environment, words):
    if "CXX" in environment:
        environment = environment | {"GPUPOOL_CACHE": str(tmp_path)}
    script = f"""
        import gpupool, torch
        {before}
        backend = torch.cuda.get_allocator_backend()
        try:
            gpupool.torch.install()
        except gpupool.UnsupportedError as error:
            print(error)
        assert torch.cuda.get_allocator_backend() == backend != "gpupool"
        assert torch.ones(4).cuda().sum().item() == 4
    """
    assert words in python(script, **environment)


def test_pytorchs_settings_still_hold(python):
    script = """
        import gpupool, torch
        gpupool.torch.install()
        torch.empty(1, device="cuda")
        share = gpupool.default_pool("cuda").info().limit / torch.cuda.mem_get_info()[1]
        print(round(share, 2))
    """
    settings = "backend:native,per_process_memory_fraction:0.25"
    assert python(script, PYTORCH_CUDA_ALLOC_CONF=settings) == "0.25\n"


def test_an_adapter_built_with_no_gpu_runs_with_no_compiler(python, tmp_path):
    cache = {"GPUPOOL_CACHE": str(tmp_path)}
    built = python("-m", "gpupool", "build-torch", CUDA_VISIBLE_DEVICES="", **cache)
    assert Path(built.strip()).parent == tmp_path
    script = """
        import gpupool, torch
        gpupool.torch.install()
        kept = torch.empty(2, device="cuda")
        print(gpupool.default_pool("cuda").stats().live_bytes)
    """
    assert python(script, CXX="no-such-compiler", **cache) == "512\n"


def test_ranks_may_compile_the_adapter_at_once(python, tmp_path):
    script = "import gpupool, torch; gpupool.torch.install(); print(torch.ones(2).cuda().tolist())"
    with ThreadPoolExecutor() as threads:
        ranks = [threads.submit(python, script, GPUPOOL_CACHE=str(tmp_path)) for _ in range(2)]
    assert [rank.result() for rank in ranks] == ["[1.0, 1.0]\n"] * 2
    assert len(list(tmp_path.glob("*.so"))) == 1
