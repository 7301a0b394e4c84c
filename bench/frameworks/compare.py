"""Runs PyTorch workloads under the stock allocators and under gpupool.

It compares their outputs, the most memory that each reserves, and the time of a step.
"""

import argparse
import gzip
import itertools
import math
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from subjects import ASYNC, DEFAULT, EXPANDABLE, OURS, JobError, Subject, report, start, together

WORKLOADS = [
    "gpt2_train_varlen",
    "llama_checkpointed",
    "llama_generate",
    "resnet50_train",
    "gnn_sampled",
    "serve_four_streams",
    "weight_streaming",
    "fsdp2_train",
]
ALLOCATORS = {"default": DEFAULT, "expandable": EXPANDABLE, "async": ASYNC, "gpupool": OURS}
PEERS_HEADER = (
    "trace,peak_live_bytes,torch_default_reserved_bytes,torch_expandable_reserved_bytes,"
    "cuda_malloc_async_reserved_bytes,gpupool_reserved_bytes"
)


def outputs_agree(subjects: list[Subject], name: str) -> bool:
    outputs = together(subjects, "outputs", name, 0)
    ours, stock = outputs.pop(OURS), list(outputs.values())
    if ours not in stock and len(stock) == 1:
        stock.append(subjects[0].do("outputs", name, 0))  # to see whether stock repeats itself
    repeated = [a for a, b in itertools.combinations(stock, 2) if a == b]
    if not all(map(math.isfinite, ours[0] + stock[0][0])):
        agree, how = False, "because some are not finite"
    elif repeated or ours in stock:
        agree, how = ours in (repeated or stock), "bit for bit"
    else:
        pairs = zip(ours[0], stock[0][0], strict=True)
        agree = all(math.isclose(a, b, rel_tol=0.01) for a, b in pairs)
        how = "within 1% (no two stock runs are the same)"
    print(f"{name}: outputs {'agree' if agree else 'DO NOT AGREE'} {how}")
    if not agree:
        print(f"  gpupool: {ours[0]}\n  default: {stock[0][0]}")
    return agree


def memory_ratios(subjects: list[Subject], name: str) -> dict[str, float]:
    # One at a time: on a shared GPU fences pass late, which costs stream-ordered pools memory.
    peaks = {subject.name: subject.do("peaks", name, 0) for subject in subjects}
    # PyTorch's own count includes what waits for record_stream, and cudaMallocAsync has none.
    live = peaks[OURS][0]
    print(f"{name}: {live:,} bytes live at the peak ({peaks[DEFAULT][0]:,} by PyTorch's count)")
    each = (f"{subject} {reserved >> 20:,}" for subject, (_, reserved) in peaks.items())
    print(f"{name}: MiB reserved at the peak: {'; '.join(each)}")
    return {subject: reserved / live for subject, (_, reserved) in peaks.items()}


def step_times(subjects: list[Subject], name: str, seconds: float) -> dict[str, list[float]]:
    """Gives each subject the GPU in turn. The pair that the target compares gets the most turns."""
    pair = [subject for subject in subjects if subject.name in (DEFAULT, OURS)]
    times: dict[str, list[float]] = defaultdict(list)
    moves, deadline = pair[1].do("page_moves"), time.monotonic() + seconds
    for turn in itertools.count():
        if turn >= 3 and time.monotonic() > deadline:
            break
        for subject in subjects if turn == 0 else pair[:: -1 if turn % 2 else 1]:
            times[subject.name].append(subject.do("step_ms"))
    moves = pair[1].do("page_moves") - moves
    print(f"{name}: {moves // turn} page moves in each of {turn} timed passes")
    return times


def verdict(name: str, agree: bool, memory: dict[str, float], steps: dict[str, float]) -> str:
    best = min((subject for subject in memory if subject != OURS), key=memory.__getitem__)
    return (
        f"{name:20} outputs {'agree' if agree else 'DIFFER'}, step {steps[OURS]:.3f} of the "
        f"default's, reserved {memory[OURS] / memory[best]:.3f} of the best stock's ({best})"
    )


def compare(subjects: list[Subject], names: list[str], seconds: float) -> bool:
    ratios, slowdowns, verdicts, passed = defaultdict(list), defaultdict(list), [], True
    for name in names:
        try:
            agree = outputs_agree(subjects, name)
            memory = memory_ratios(subjects, name)
            times = step_times(subjects, name, seconds)
        except JobError as error:
            print(f"{name}: {error}")
            verdicts.append(f"{name:20} FAILED")
            passed = False
            continue
        default_ms = statistics.median(times[DEFAULT])
        steps = {subject: statistics.median(each) / default_ms for subject, each in times.items()}
        for subject, samples in times.items():
            report(f"M3 reserved over live, {name}", subject, "ratio", [memory[subject]])
            report(f"M3 step, {name}", subject, "ms", samples)
            ratios[subject].append(memory[subject])
            slowdowns[subject].append(steps[subject])
        verdicts.append(verdict(name, agree, memory, steps))
        passed &= agree
    for row, figures in ("reserved over live", ratios), ("step over the default's", slowdowns):
        for subject, each in figures.items():
            report(f"M3 {row}, geometric mean", subject, "ratio", [statistics.geometric_mean(each)])
    print("\n".join(["Under gpupool:", *verdicts]))
    return passed


def record(subjects: list[Subject], names: list[str], seeds: list[int], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    peers = [PEERS_HEADER]
    for seed, name in itertools.product(seeds, names):
        trace = directory / f"{name}_seed{seed}.csv"
        peaks = {
            subject.name: subject.do(
                "peaks", name, seed, str(trace) if subject.name == OURS else ""
            )
            for subject in subjects
        }
        trace.with_suffix(".csv.gz").write_bytes(gzip.compress(trace.read_bytes(), 6))
        trace.unlink()
        figures = [peaks[DEFAULT][0], *(reserved for _, reserved in peaks.values())]
        peers.append(",".join([trace.stem, *map(str, figures)]))
        (directory / "peers.csv").write_text("\n".join(peers) + "\n")
    together(subjects, "unload")
    subjects[0].do("snapshot", "gpt2_train_varlen", 3, str(directory / "snapshot.pickle"))
    print("\n".join(peers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME")
    parser.add_argument(
        "--allocators",
        nargs="+",
        choices=ALLOCATORS,
        default=list(ALLOCATORS),
        help="default and gpupool always run, since every figure compares them",
    )
    parser.add_argument("--seconds", type=float, default=9, help="for timing each workload")
    parser.add_argument(
        "--record",
        nargs="+",
        type=int,
        metavar="SEED",
        help="do not compare: record traces with these seeds, their peaks, and a PyTorch snapshot",
    )
    parser.add_argument("--into", type=Path, default="traces", help="the directory to record into")
    options = parser.parse_args()
    chosen = {"default", "gpupool", *options.allocators}
    allocators = [name for word, name in ALLOCATORS.items() if word in chosen]
    if options.record:
        record(start(), options.only, options.record, options.into)
    elif not compare(start(allocators), options.only, options.seconds):
        sys.exit(1)


if __name__ == "__main__":
    main()
