"""Plays the shared scenarios through the Python package. See ../README.md."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from verbs import Verbs

import gpupool

START = ["open - 0 0 0 -> p", "stream p -> a", "stream p -> b"]


class MismatchError(Exception):
    """A step did not do what its line says."""


@dataclass
class Scenario:
    name: str
    tags: list[str]
    steps: list[tuple[str, str]] = field(default_factory=list)  # each a place and a line


def load(directory: Path) -> Iterator[Scenario]:
    for path in sorted(directory.glob("*.txt")):
        scenarios = []
        for number, row in enumerate(path.read_text().splitlines(), 1):
            match row.partition("#")[0].split():
                case ["scenario", name, *tags]:
                    scenarios.append(Scenario(name, tags, [("at the start", s) for s in START]))
                case [_, *_] as words:
                    scenarios[-1].steps.append((f"{path}:{number}", " ".join(words)))
        yield from scenarios


def step(verbs: Verbs, line: str) -> None:
    line, _, failure = line.partition(" ! ")
    line, _, wanted = line.partition(" -> ")
    if failure:
        code, _, text = failure.partition(" ")
        try:
            verbs.perform(line)
        except getattr(gpupool, code.title().replace("_", "") + "Error") as error:
            if text in str(error):
                return
            raise
        raise MismatchError("it did not fail")

    results = verbs.perform(line)
    for i, word in enumerate(wanted.split()):
        if not word.isdigit():
            verbs.values[word] = results[i]
        elif results[i] != int(word):
            raise MismatchError(f"the results are {results}")


def play(scenario: Scenario, directory: Path, device: str) -> str | None:
    """Returns what went wrong, if anything did."""
    where = ""
    try:
        with Verbs(directory, device) as verbs:
            for place, line in scenario.steps:
                where = f"{place}: {line}"
                step(verbs, line)
            where = "at the end"
    except Exception as error:
        return f"{where}: {error!r}"
    return None


def main(directory: Path) -> int:
    device = os.environ.get("GPUPOOL_TEST_DEVICE") or "host"
    # It keeps the CUDA context, which each scenario's pool would otherwise make anew.
    gpupool.default_pool(device)
    foreign = "host" if device.startswith("cuda") else "cuda"
    passed = failed = skipped = 0
    for scenario in load(directory):
        if foreign in scenario.tags:
            print(f"skipped {scenario.name}: it needs a {foreign} device")
            skipped += 1
        elif problem := play(scenario, directory, device):
            print(f"FAILED {scenario.name}: {problem}", flush=True)
            failed += 1
        else:
            passed += 1
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
