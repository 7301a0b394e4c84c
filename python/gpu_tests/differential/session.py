"""Plays seeds in this process, and prints a line of JSON for each.

Usage: python -m gpu_tests.differential.session FRAMEWORK ALLOCATOR SEED...
"""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from collections import Counter

from .generator import generate
from .program import RULES

STARTUP_TIMEOUT_S, PROGRAM_TIMEOUT_S = 90, 15


def new_player(framework, allocator):
    if allocator == "gpupool":
        importlib.import_module(f"gpupool.{framework}").install()
    module = importlib.import_module(f"{__package__}.{framework}_player")
    return getattr(module, f"{framework.title()}Player")()


def describe_wrong_row(program, row, found):
    wanted = program.rows[row]
    wrong = Counter(a for a, b in zip(found, wanted.columns(), strict=True) if a != b)
    lines = [f"row {row} should hold {wanted.total}; values and counts: {wrong.most_common(3)}"]
    for index, step in enumerate(program.steps):
        if getattr(step, "array", None) == wanted.array:
            lines.append(f"  {index}: {step}")
    return "\n".join(lines)


def play(player, program):
    found = player.play(program)
    wrong = [row for row, wanted in enumerate(program.rows) if found[row] != wanted.columns()]
    return {
        "rows": len(program.rows),
        "wrong_rows": len(wrong),
        "first_wrong": describe_wrong_row(program, wrong[0], found[wrong[0]]) if wrong else "",
        "left_bytes": player.left_behind(),
    }


def main(framework, allocator, *seeds):
    faulthandler.enable()
    faulthandler.dump_traceback_later(STARTUP_TIMEOUT_S, exit=True)
    player, rule = new_player(framework, allocator), RULES[framework]
    for seed in map(int, seeds):
        faulthandler.dump_traceback_later(PROGRAM_TIMEOUT_S, exit=True)
        program = generate(seed, rule)
        spoiled = program.breaks_a_capture and not rule.recovers_from_a_broken_capture
        print(json.dumps({"seed": seed, "spoiled": spoiled, **play(player, program)}), flush=True)
        if spoiled:
            break


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        # A capture may be open, under which destructors would abort and bury the cause.
        os._exit(1)
