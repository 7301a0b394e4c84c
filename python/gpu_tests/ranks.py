"""A torchrun script that knows nothing of gpupool. Ranks must train as one process would."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def shard_each_layer(model):
    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), device_id=0
    ),
    "fsdp2": shard_each_layer,
}


def train(model, batches, probe):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(probe)


def main(backend, *wrappers):
    torch.cuda.set_device(0)
    dist.init_process_group(backend)
    torch.manual_seed(0)
    layers = nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 8)
    model = nn.Sequential(*layers).cuda()
    batches, probe = torch.randn(4, 64, 512).cuda(), torch.randn(8, 512).cuda()
    expected = train(copy.deepcopy(model), batches, probe)
    mine = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    for name in wrappers:
        got = train(WRAPPERS[name](copy.deepcopy(model)), mine, probe)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
        sys.stdout.write(f"{name} on {torch.cuda.get_allocator_backend()}\n")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
