"""A process for each allocator, since PyTorch chooses one as it is imported."""

import contextlib
import faulthandler
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

DEFAULT, OURS = "PyTorch default", "gpupool"
EXPANDABLE, ASYNC = "PyTorch expandable segments", "PyTorch cudaMallocAsync"
SETTINGS = {
    DEFAULT: "backend:native",
    EXPANDABLE: "expandable_segments:True",
    ASYNC: "backend:cudaMallocAsync",
    OURS: "backend:native",
}


class JobError(Exception):
    pass


@contextlib.contextmanager
def on_the_common_core() -> Iterator[None]:
    """Times every subject on one core, since those of a virtual machine differ in speed."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _serve(name: str, module: str, orders: Connection) -> None:
    faulthandler.enable()
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[name]
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # deterministic kernels need it
    os.environ["OMP_NUM_THREADS"] = "2"
    if name == OURS:
        import gpupool.torch

        gpupool.torch.install()
    jobs = importlib.import_module(module).Jobs()
    while True:
        job, arguments = orders.recv()
        try:
            orders.send(getattr(jobs, job)(*arguments))
        except Exception:
            orders.send(JobError(f"{job} under {name}: {traceback.format_exc()}"))


class Subject:
    """A process that runs the methods of a module's class Jobs, under one allocator."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self._orders, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        fork.Process(target=_serve, args=(name, module, theirs), daemon=True).start()
        theirs.close()

    def begin(self, job: str, *arguments: object) -> None:
        self._orders.send((job, arguments))

    def do(self, job: str, *arguments: object) -> Any:
        self.begin(job, *arguments)
        return results([self])[self.name]


def start(names: Iterable[str] = SETTINGS, module: str = "jobs") -> list[Subject]:
    if not os.environ.get("GPUPOOL_TEST_DEVICE", "cuda").startswith("cuda"):
        print("needs a GPU")
        sys.exit(77)
    return [Subject(name, module) for name in names]


def results(subjects: Sequence[Subject]) -> dict[str, Any]:
    """Waits for the jobs that were begun, all of them even if one has failed."""
    answers, failures = {}, []
    for subject in subjects:
        try:
            answer = subject._orders.recv()
        except (EOFError, ConnectionError):
            sys.exit(f"The process for {subject.name} died.")
        answers[subject.name] = answer
        if isinstance(answer, JobError):
            failures.append(answer)
    if failures:
        raise failures[0]
    return answers


def together(subjects: Sequence[Subject], job: str, *arguments: object) -> dict[str, Any]:
    for subject in subjects:
        subject.begin(job, *arguments)
    return results(subjects)


def report(
    row: str, subject: str, unit: str, samples: Sequence[float], interface: str = "PyTorch"
) -> None:
    figures = {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
    labels = {"row": row, "interface": interface, "subject": subject, "unit": unit}
    print(json.dumps(labels | {key: round(value, 4) for key, value in figures.items()}), flush=True)
