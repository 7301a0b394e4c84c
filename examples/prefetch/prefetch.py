"""A prefetching loader for PyTorch, with no event and no record_stream in it.

Batches are uploaded on one stream while earlier ones train on another. A tensor holds its buffer's
guard, so the memory is reused only after the backward pass has let go of it.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

import gpupool

Batch = NDArray[np.float32]
FEATURES = 1024


def prefetch(batches: Iterable[Batch], depth: int = 2) -> Iterator[torch.Tensor]:
    pool = gpupool.default_pool(f"cuda:{torch.cuda.current_device()}")
    copy = pool.new_stream()
    compute = pool.wrap_stream(torch.cuda.current_stream())
    ahead: deque[gpupool.Buffer] = deque()
    for batch in batches:
        ahead.append(pool.alloc(batch.shape, batch.dtype, copy))
        ahead[-1].upload(batch.data, copy)
        if len(ahead) > depth:
            yield lend(ahead.popleft(), compute)
    while ahead:
        yield lend(ahead.popleft(), compute)


def lend(buffer: gpupool.Buffer, compute: gpupool.Stream) -> torch.Tensor:
    """Makes compute follow the upload. The buffer is freed when the tensor is dropped."""
    with buffer.into_read(compute) as guard:
        return torch.from_dlpack(guard)


def load() -> Iterator[Batch]:
    random = np.random.default_rng(0)
    for _ in range(20):
        yield random.random((int(random.integers(512, 4096)), FEATURES), np.float32)


def train(batches: Iterable[torch.Tensor]) -> torch.Tensor:
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, FEATURES).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.cpu()


def main() -> None:
    expected = train(torch.from_numpy(batch).cuda() for batch in load())
    if not torch.equal(train(prefetch(load())), expected):
        sys.exit("Prefetching changed the result.")
    print("Prefetching trained the same weights as plain copies, bit for bit.")


if __name__ == "__main__":
    main()
