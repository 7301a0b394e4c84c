"""Plays generated programs under each framework's own allocator and under gpupool.

Both must give the model's results, and leave no memory behind.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from .generator import generate
from .program import RULES

ALLOCATORS = ["stock", "gpupool"]
MOST_DEATHS = 2  # Each costs a new process.
MOST_SHOWN = 3


@dataclass
class Run:
    outcomes: dict = field(default_factory=dict)
    deaths: list = field(default_factory=list)
    seconds: float = 0


def run_seeds(framework, allocator, seeds):
    """Plays the seeds in as few processes as it can. A seed that kills one is passed over."""
    run, start = Run(), time.monotonic()
    # With more hardware queues than streams, a delayed stream holds up no other.
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "OMP_NUM_THREADS": "1"}
    while seeds and len(run.deaths) < MOST_DEATHS:
        command = [sys.executable, "-m", f"{__package__}.session", framework, allocator]
        done = subprocess.run(
            [*command, *map(str, seeds)], env=environment, capture_output=True, text=True
        )
        outcomes = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        run.outcomes |= {outcome["seed"]: outcome for outcome in outcomes}
        seeds = seeds[len(outcomes) :]
        if done.returncode or not outcomes:
            where = f"at seed {seeds.pop(0)}" if seeds else "as it exited"
            run.deaths.append(f"status {done.returncode} {where}:\n{done.stderr[-3500:]}")
    run.seconds = time.monotonic() - start
    return run


def leaks(run, stock):
    for seed, outcome in run.outcomes.items():
        (live, reserved), allowed = outcome["left_bytes"], 0
        # PyTorch itself keeps memory after a broken capture, so there stock sets the allowance.
        if outcome["spoiled"]:
            allowed = stock.outcomes.get(seed, outcome)["left_bytes"][1]
        if live or reserved > allowed:
            yield f"seed {seed} left {live} bytes live and {reserved} reserved ({allowed} allowed)"


def judge(name, run, stock):
    """Prints what went wrong, and returns a summary and whether all went well."""
    outcomes = run.outcomes.values()
    wrong = [f"seed {o['seed']}: {o['first_wrong']}" for o in outcomes if o["wrong_rows"]]
    leaked = list(leaks(run, stock))
    for fault in wrong[:MOST_SHOWN] + leaked[:MOST_SHOWN] + run.deaths:
        print(f"{name}, {fault}")
    rows, wrong_rows = (sum(o[key] for o in outcomes) for key in ("rows", "wrong_rows"))
    summary = (
        f"{name}: {len(outcomes)} programs in {run.seconds:.0f} s, {len(wrong)} wrong "
        f"({wrong_rows} of {rows} rows), {len(leaked)} left memory behind, "
        f"{len(run.deaths)} processes died"
    )
    return summary, not (wrong or leaked or run.deaths)


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=40, help="how many seeds")
    parser.add_argument("--print", action="store_true", help="list the first seed's steps instead")
    options = parser.parse_args()
    if options.print:
        for framework in options.frameworks:
            for index, step in enumerate(generate(options.first, RULES[framework]).steps):
                print(f"{framework} {index}: {step}")
        return
    if not os.environ.get("GPUPOOL_TEST_DEVICE", "").startswith("cuda"):
        print("needs a GPU: set GPUPOOL_TEST_DEVICE=cuda")
        sys.exit(77)

    seeds = list(range(options.first, options.first + options.count))
    pairs = [(f, allocator) for f in options.frameworks for allocator in options.allocators]
    with ThreadPoolExecutor(len(pairs)) as threads:
        runs = dict(
            zip(pairs, threads.map(lambda pair: run_seeds(*pair, seeds), pairs), strict=True)
        )
    verdicts = [
        judge(f"{framework} under {allocator}", run, runs.get((framework, "stock"), Run()))
        for (framework, allocator), run in runs.items()
    ]
    print("\n".join(summary for summary, _ in verdicts))
    sys.exit(not all(passed for _, passed in verdicts))


if __name__ == "__main__":
    main()
