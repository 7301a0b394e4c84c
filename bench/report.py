"""Turns the benchmarks' lines of JSON into a table of ratios, one JSON file and a chart."""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

HIGHER_IS_BETTER = {"GB/s", "batch"}
# The rows that the chart shows.
HEADLINES = [
    ("A1 churn", "C"),
    ("A1 churn", "Go"),
    ("A2 churn on 8 threads", "C"),
    ("A3 one block", "C"),
    ("G1 guard 8 buffers, last written here", "C"),
    ("G2 hand a buffer over", "Python"),
    ("T1 stage 16 arrays", "C"),
    ("T3 upload 512 MiB", "C"),
    ("T3 download 512 MiB", "C"),
    ("T4 upload 256 B", "Python"),
]


@dataclass(frozen=True)
class Figure:
    row: str
    interface: str
    subject: str
    unit: str
    median: float
    min: float
    max: float

    @property
    def ours(self) -> bool:
        return self.subject.startswith("gpupool")

    @property
    def cost(self) -> float:
        return 1 / self.median if self.unit in HIGHER_IS_BETTER else self.median

    def __str__(self) -> str:
        def number(value: float) -> str:
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"

        spread = f" ({number(self.min)} to {number(self.max)})" if self.min != self.max else ""
        return f"{number(self.median)} {self.unit}{spread}"


@dataclass(frozen=True)
class Result:
    ours: Figure
    peer: Figure | None

    @property
    def ratio(self) -> float | None:
        """How many times better gpupool is."""
        return self.peer.cost / self.ours.cost if self.peer and self.ours.cost > 0 else None


def read(logs: list[Path]) -> list[Figure]:
    lines = [line for log in logs for line in log.read_text().splitlines() if line.startswith("{")]
    rows: list[dict[str, Any]] = [json.loads(line) for line in lines]
    return [Figure(**{name: row[name] for name in Figure.__annotations__}) for row in rows]


def compare(figures: list[Figure]) -> list[Result]:
    """Sets each figure of ours beside the best peer in its language, or else in C."""
    peers = defaultdict(list)
    for figure in figures:
        if not figure.ours:
            peers[figure.row, figure.interface].append(figure)

    def best_peer(ours: Figure) -> Figure | None:
        rivals = peers[ours.row, ours.interface]
        if not rivals and ours.interface in {"Go", "Rust"}:
            rivals = peers[ours.row, "C"]
        return min(rivals, key=lambda peer: peer.cost, default=None)

    return [Result(f, best_peer(f)) for f in sorted(figures, key=lambda f: f.row) if f.ours]


def table(results: list[Result]) -> str:
    lines = ["| Work | From | gpupool | Best peer | Ratio |", "| --- | --- | --- | --- | --- |"]
    for result in results:
        ours, peer = result.ours, result.peer
        cells = [
            ours.row + ours.subject.removeprefix("gpupool"),
            ours.interface,
            str(ours),
            f"{peer.subject}: {peer}" if peer else "",
            f"{result.ratio:.2f}" if result.ratio else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas  # only the chart needs it

    by_row = {(r.ours.row, r.ours.interface): r for r in results if r.ours.subject == "gpupool"}
    shown = [by_row[key] for key in reversed(HEADLINES) if key in by_row]
    bars = {
        f"{r.ours.row.partition(' ')[2]}, from {r.ours.interface}": (r.ratio, r.peer.subject)
        for r in shown
        if r.ratio and r.peer
    }
    if not bars:
        return
    canvas = Canvas(figsize=(9, 0.4 * len(bars) + 1), layout="constrained")
    axes = canvas.subplots()
    axes.barh(list(bars), [ratio - 1 for ratio, _ in bars.values()], left=1, color="#2b6cb0")
    for row, (ratio, peer) in enumerate(bars.values()):
        axes.text(
            1.05 * max(ratio, 1), row, f"{ratio:.1f} \N{MULTIPLICATION SIGN} {peer}", va="center"
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Speed over the best peer's, in the same run")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(0.6, 5 * max(ratio for ratio, _ in bars.values()))
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+", help="the benchmarks' output")
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument(
        "--chart", type=Path, help="draw the headline ratios here, if there are peers"
    )
    arguments = parser.parse_args()
    figures = read(arguments.logs)
    results = compare(figures)
    print(table(results))
    if arguments.json:
        arguments.json.write_text(
            json.dumps([asdict(figure) for figure in figures], indent=1) + "\n"
        )
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
