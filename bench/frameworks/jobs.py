"""What a subject's process can be asked to do with the workloads."""

import gc
import random
import time
from typing import Any

import torch
import transformers
import workloads
from ballast import device_with_only
from subjects import on_the_common_core
from torch.distributed.tensor import DTensor

import gpupool

transformers.logging.set_verbosity_error()
# cuDNN's attention compiles a plan for each new shape, which would be most of the time.
torch.backends.cuda.enable_cudnn_sdp(False)


def _build(name: str, seed: int) -> workloads.Workload:
    random.seed(seed)
    torch.manual_seed(seed)
    with torch.device(workloads.DEVICE):
        built: workloads.Workload = getattr(workloads, name)()
    return built


def _release_memory() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _pass(workload: workloads.Workload) -> None:
    for shape in workload.shapes:
        workload.step(shape)
    torch.cuda.synchronize()


def _checksum(tensor: Any) -> int:
    """Changes with any one bit of the tensor."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return int(local.detach().flatten().view(torch.int16).sum(dtype=torch.int64))


class Jobs:
    workload: workloads.Workload

    def unload(self) -> None:
        vars(self).pop("workload", None)
        _release_memory()

    def outputs(self, name: str, seed: int) -> tuple[list[float], list[int]]:
        """Runs a third of the steps with deterministic kernels. Returns means and checksums."""
        self.unload()
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.use_deterministic_algorithms(True)
        try:
            workload = _build(name, seed)
            results = [workload.step(shape) for shape in workload.shapes[::3]]
        finally:
            torch.use_deterministic_algorithms(False)
        checksums = [_checksum(tensor) for tensor in [*results, *workload.model.parameters()]]
        return [float(result.double().abs().mean()) for result in results], checksums

    def peaks(self, name: str, seed: int, trace: str = "") -> tuple[int, int]:
        """Builds a workload and makes one pass. Returns the most bytes live and reserved."""
        self.unload()
        if trace:
            gpupool.default_pool("cuda").start_recording(trace)
        self.workload = _build(name, seed)
        _pass(self.workload)
        if trace:
            gpupool.default_pool("cuda").stop_recording()
        stats = torch.cuda.memory_stats()
        return stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]

    @on_the_common_core()
    def step_ms(self) -> float:
        """Times another pass of the workload that `peaks` built."""
        start = time.perf_counter()
        _pass(self.workload)
        return 1000 * (time.perf_counter() - start) / len(self.workload.shapes)

    def page_moves(self) -> int:
        return gpupool.default_pool("cuda").stats().page_moves

    def snapshot(self, name: str, steps: int, path: str) -> None:
        self.unload()
        torch.cuda.memory._record_memory_history(stacks="python")
        workload = _build(name, 0)
        _pass(workload._replace(shapes=workload.shapes[:steps]))
        torch.cuda.memory._dump_snapshot(path)
        torch.cuda.memory._record_memory_history(None)

    def load_for_batches(self, batch: int, lengths: list[int]) -> None:
        """Builds GPT-2 and its optimizer, and loads their kernels while memory is plentiful."""
        self.workload = _build("gpt2_train_varlen", 0)
        self._trains(batch, lengths)

    def largest_batch(self, cap_bytes: int, lengths: list[int], too_large: int) -> int:
        fits = 0
        with device_with_only(cap_bytes):
            while too_large - fits > 1:
                batch = (fits + too_large) // 2
                if self._trains(batch, lengths):
                    fits = batch
                else:
                    too_large = batch
        return fits

    def _trains(self, batch: int, lengths: list[int]) -> bool:
        try:
            _pass(self.workload._replace(shapes=[(batch, length) for length in lengths]))
            trained = True
        except torch.OutOfMemoryError:
            trained = False
        except RuntimeError as error:
            # The driver and cuBLAS run out in words of their own.
            if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
                raise
            trained = False
        self.workload.model.zero_grad()
        _release_memory()
        return trained
