"""PyTorch programs with real architectures, random weights and random inputs.

Each function builds its model from the seeds in force and returns a Workload. The shapes of its
steps are drawn once, so every pass over them asks for the same memory.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet50
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

DEVICE = "cuda"


class Workload(NamedTuple):
    model: Any
    shapes: Sequence[Any]
    step: Callable[[Any], Any]  # takes one of the shapes, and returns a tensor


def tokens(model: Any, batch: int, length: int) -> Any:
    return torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)


def training(
    model: Any, shapes: Sequence[Any], loss_of: Callable[[Any], Any], autocast: bool = True
) -> Workload:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)

    def step(shape: Any) -> Any:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = loss_of(shape)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(model, shapes, step)


def language_training(model: Any, shapes: Sequence[tuple[int, int]]) -> Workload:
    def loss_of(shape: tuple[int, int]) -> Any:
        text = tokens(model, *shape)
        return model(text, labels=text, use_cache=False).loss

    return training(model, shapes, loss_of)


def llama(layers: int, width: int) -> Any:
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 8 // 3 // 256 * 256,
        num_attention_heads=width // 128,
    )
    return LlamaForCausalLM(config)


def gpt2_train_varlen() -> Workload:
    shapes = [(8, random.randint(128, 1024)) for _ in range(14)]
    return language_training(GPT2LMHeadModel(GPT2Config()), shapes)


def llama_checkpointed() -> Workload:
    model = llama(12, 1536)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return language_training(model, [(4, random.randint(256, 2048)) for _ in range(10)])


def llama_generate() -> Workload:
    model = llama(8, 2048).bfloat16().eval()

    def step(shape: tuple[int, int]) -> Any:
        prompts = tokens(model, *shape)
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=24,
            max_new_tokens=24,
            do_sample=False,
            pad_token_id=0,
        )

    shapes = [(random.randint(8, 64), random.randint(32, 384)) for _ in range(5)]
    return Workload(model, shapes, step)


def resnet50_train() -> Workload:
    model = resnet50()

    def loss_of(batch: int) -> Any:
        images = torch.randn(batch, 3, 224, 224, device=DEVICE)
        labels = torch.randint(1000, (batch,), device=DEVICE)
        return nn.functional.cross_entropy(model(images), labels)

    return training(model, [128] * 8, loss_of)


def attend(layer: Any, x: Any, sources: Any, targets: Any) -> Any:
    """One layer of graph attention, with four heads."""
    features = layer["project"](x)
    ends = layer["score"](features)
    weights = nn.functional.leaky_relu(ends[sources, :4] + ends[targets, 4:]).exp()
    totals = weights.new_zeros(len(x), 4).index_add(0, targets, weights)
    messages = features.view(len(x), 4, -1)[sources] * (weights / totals[targets])[..., None]
    return nn.functional.elu(torch.zeros_like(x).index_add(0, targets, messages.flatten(1)))


def gnn_sampled() -> Workload:
    width = 256
    model = nn.ModuleList(
        nn.ModuleDict({"project": nn.Linear(width, width), "score": nn.Linear(width, 8)})
        for _ in range(3)
    )

    def loss_of(nodes: int) -> Any:
        x = torch.randn(nodes, width, device=DEVICE)
        sources, targets = torch.randint(nodes, (2, 6 * nodes), device=DEVICE)
        for layer in model:
            x = attend(layer, x, sources, targets)
        return nn.functional.cross_entropy(x, torch.randint(width, (nodes,), device=DEVICE))

    shapes = [random.randint(20_000, 150_000) for _ in range(40)]
    return training(model, shapes, loss_of, autocast=False)


def serve_four_streams() -> Workload:
    model = BertModel(BertConfig(num_hidden_layers=6)).eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def step(request: tuple[int, int, int]) -> Any:
        turn, batch, length = request
        with torch.cuda.stream(streams[turn % 4]), torch.no_grad():
            with torch.autocast(DEVICE, torch.bfloat16):
                answer = model(tokens(model, batch, length)).pooler_output
            return answer.float().cpu()

    shapes = [(turn, random.randint(1, 96), random.randint(16, 512)) for turn in range(100)]
    return Workload(model, shapes, step)


def weight_streaming() -> Workload:
    """Inference on weights that lie in pinned memory, and are copied in one layer ahead."""
    width, copier = 2048, torch.cuda.Stream()
    norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(16)).bfloat16()

    def pinned(rows: int, columns: int) -> Any:
        return (torch.randn(rows, columns) / rows**0.5).bfloat16().cpu().pin_memory()

    hidden_widths = [random.choice([4096, 6144, 8192]) for _ in norms]
    stored = [(pinned(width, hidden), pinned(hidden, width)) for hidden in hidden_widths]

    def fetch(layer: int) -> list[Any]:
        copier.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copier):
            return [weight.to(DEVICE, non_blocking=True) for weight in stored[layer]]

    def step(rows: int) -> Any:
        compute, coming = torch.cuda.current_stream(), fetch(0)
        x = torch.randn(rows, width, device=DEVICE, dtype=torch.bfloat16)
        for layer, norm in enumerate(norms):
            compute.wait_stream(copier)
            up, down = coming
            up.record_stream(compute)
            down.record_stream(compute)
            if layer + 1 < len(norms):
                coming = fetch(layer + 1)
            with torch.no_grad():
                x = x + nn.functional.gelu(norm(x) @ up) @ down
        return x.mean(0, dtype=torch.float32).cpu()

    return Workload(norms, [256 * random.randint(16, 64) for _ in range(15)], step)


class CheckpointedBlock(nn.Sequential):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return x + checkpoint(super().forward, x, use_reentrant=False)


class SumOfChunks(DefaultReduceScatter):  # type: ignore[misc]
    """Replaces the fake process group's reduce-scatter, which leaves its output unwritten."""

    def __call__(self, output_tensor: Any, input_tensor: Any, **_: Any) -> None:
        torch.sum(input_tensor.view(-1, output_tensor.numel()), 0, out=output_tensor)


def fsdp2_train() -> Workload:
    """The first of eight ranks, with FSDP2's real streams and allocations and no communication."""
    width, ranks = 2048, 8
    with torch.device("cpu"):
        if not distributed.is_initialized():
            distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        mesh = init_device_mesh(DEVICE, (ranks,))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)

    def sharded(module: Any) -> Any:
        fully_shard(module, mesh=mesh, mp_policy=precision)
        module.set_custom_reduce_scatter(SumOfChunks())
        return module

    def block() -> Any:
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        return CheckpointedBlock(nn.LayerNorm(width), up, nn.GELU(), down)

    # Each block is sharded as it is built, or the whole model would set the peak.
    model = sharded(nn.Sequential(*(sharded(block()) for _ in range(24)), nn.LayerNorm(width)))

    def loss_of(rows: int) -> Any:
        x = torch.randn(rows, width, device=DEVICE, dtype=torch.bfloat16)
        return nn.functional.mse_loss(model(x).float(), x.float())

    return training(model, [16384] * 4, loss_of, autocast=False)
