#!/usr/bin/env python3
"""Breaks core in each way that core/proof/mutants.toml lists, and sees the simulator notice.

One test binary holds all the mutants: each function that has any chooses its body by an environment
variable. It is built through the go command's overlay, so the checkout is never changed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

CORE = Path(__file__).resolve().parent.parent / "core"
PROOF = CORE / "proof"
# The simulated tests of `make test`, the quickest first.
TESTS = ("TestScripts", "TestFrameworkPrograms", "TestRandomPrograms", "TestEachDriverCallFails")
BUDGET = {"GPUPOOL_PROOF_OPERATIONS": "1000000", "GPUPOOL_PROOF_FAULT_SEEDS": "1"}
VERDICT = re.compile(r"broken guarantee: (.*)")
# A function as gofmt lays it out: on one line, or down to a brace in the first column.
FUNCTION = re.compile(
    r"^(?P<head>func [^\n]*?) \{(?P<body> [^\n]* |\n.*?\n)\}$", re.MULTILINE | re.DOTALL
)
SWITCH = 'package {}\n\nimport "os"\n\nvar mutant = os.Getenv("MUTANT")\n'


@dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    old: str
    new: str


def with_mutants(function: re.Match[str], mutants: list[Mutant]) -> str:
    body = function["body"]
    branches = [
        f"if mutant == {json.dumps(m.name)} {{{body.replace(m.old, m.new)}}}"
        for m in mutants
        if m.old in body
    ]
    return (
        f"{function['head']} {{ {' else '.join(branches)} else {{{body}}} }}"
        if branches
        else function[0]
    )


def mutated_files(mutants: list[Mutant]) -> dict[Path, str]:
    files, stale = {}, []
    for name in {m.file for m in mutants}:
        path, own = CORE / name, [m for m in mutants if m.file == name]
        text = path.read_text()
        bodies = "".join(function["body"] for function in FUNCTION.finditer(text))
        stale += [
            f"{m.name}: {name} has {m.old!r} {n} times, not once"
            for m in own
            if (n := bodies.count(m.old)) != 1
        ]
        files[path] = FUNCTION.sub(partial(with_mutants, mutants=own), text)
        files[path.with_name("mutant.go")] = SWITCH.format(path.parent.name)
    if stale:
        sys.exit("These mutants no longer match the code:\n" + "\n".join(stale))
    return files


def build(mutants: list[Mutant], directory: Path) -> Path:
    replace = {}
    for number, (path, text) in enumerate(mutated_files(mutants).items()):
        source = directory / f"{number}-{path.name}"
        source.write_text(text)
        replace[str(path)] = str(source)
    overlay, binary = directory / "overlay.json", directory / "proof.test"
    overlay.write_text(json.dumps({"Replace": replace}))
    command = [
        os.environ.get("GO", "go"),
        "test",
        "-c",
        "-vet=off",
        f"-overlay={overlay}",
        f"-o={binary}",
    ]
    if subprocess.run(command, cwd=PROOF, check=False).returncode != 0:
        sys.exit("The mutants do not build.")
    return binary


def outcome(binary: Path, name: str) -> tuple[str, str]:
    """Runs the tests on a mutant. Only their own verdict catches it: a crash or a hang does not."""
    for test in TESTS:
        command = [
            str(binary),
            f"-test.run={test}",
            "-test.failfast",
            "-test.timeout=10m",
            "-rapid.shrinktime=0s",
        ]
        environment = os.environ | BUDGET | {"MUTANT": name}
        ran = subprocess.run(
            command, cwd=PROOF, env=environment, capture_output=True, text=True, check=False
        )
        if verdict := VERDICT.search(ran.stdout):
            return "caught", verdict[1][:60]
        if ran.returncode != 0:
            return "CRASHED", f"\n{(ran.stdout + ran.stderr)[:2000]}"
    return "SURVIVED", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="try only the mutants whose names have one of these"
    )
    words = parser.parse_args().words
    mutants = [
        Mutant(name, *edit)
        for name, edit in tomllib.loads((PROOF / "mutants.toml").read_text()).items()
    ]
    names = [m.name for m in mutants if not words or any(word in m.name for word in words)]
    if not names:
        parser.error("no mutant has such a name")

    caught = 0
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as workers:
        run = partial(outcome, build(mutants, Path(directory)))
        control = None if words else workers.submit(run, "")
        for name, (result, detail) in zip(names, workers.map(run, names), strict=True):
            print(f"{result:9}{name:56} {detail}", flush=True)
            caught += result == "caught"
    print(f"{caught} of {len(names)} mutants were caught.")
    if control and control.result()[0] != "SURVIVED":
        sys.exit(
            f"That shows nothing, since the tests fail with no mutant too: {control.result()[1]}"
        )
    sys.exit(caught != len(names))


if __name__ == "__main__":
    main()
