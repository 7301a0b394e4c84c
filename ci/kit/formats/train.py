"""Usage: train.py [SNAPSHOT]

Trains a small model, and prints its peaks as JSON: PyTorch's if it is to save a snapshot, and
otherwise those of the pool that `python -m gpupool run` has installed.
"""

import json
import sys

import torch

import gpupool

WIDTH, TOKENS = 1024, 4096


def train(snapshot: str | None) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [torch.nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True) for _ in range(4)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, TOKENS, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters())
    early = torch.empty(1 << 20, device="cuda")
    if snapshot:  # only now, so that the history lacks blocks that it frees and blocks that stay
        torch.cuda.memory._record_memory_history()
    del early
    for step, length in enumerate([192, 384, 128, 512, 256, 448]):
        inputs = torch.randn(32, length, WIDTH, device="cuda")
        targets = torch.randint(TOKENS, (32 * length,), device="cuda")
        logits = model(inputs).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if snapshot and step == 3:
            torch.cuda.empty_cache()
    torch.cuda.synchronize()


def main() -> None:
    snapshot = sys.argv[1] if len(sys.argv) > 1 else None
    train(snapshot)
    if snapshot:
        torch.cuda.memory._dump_snapshot(snapshot)
        stats = torch.cuda.memory_stats()
        live, reserved = stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]
    else:
        pool = gpupool.default_pool("cuda:0").stats()
        live, reserved = pool.peak_live_bytes, pool.peak_reserved_bytes
    print(json.dumps({"peak_live_bytes": live, "peak_reserved_bytes": reserved}))


if __name__ == "__main__":
    main()
