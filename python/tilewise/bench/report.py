"""Results as tables, as CSV and as a plot."""

import csv
import math
import statistics
from collections.abc import Callable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from tilewise.bench import roofline
from tilewise.bench.contenders import OURS
from tilewise.bench.runner import PASSES, Measurement, Results

Grid = dict[str, dict[str, Measurement]]  # By case, then by contender.


def _grid(results: Results, *phases: str) -> Grid:
    """Where a case has several of the passes, the last one stands."""
    grid: Grid = {}
    for one in results.measurements:
        if one.phase in phases:
            grid.setdefault(one.case.title, {})[one.contender] = one
    return grid


def _contenders(results: Results) -> list[str]:
    measured = {one.contender for one in results.measurements}
    return [name for name in results.contenders if name in measured]


def _speed_up(row: dict[str, Measurement]) -> float | None:
    peers = [one.seconds for name, one in row.items() if name != OURS]
    return min(peers) / row[OURS].seconds if peers and OURS in row else None


def _megabytes(one: Measurement) -> float:
    return float("nan") if one.peak_bytes is None else one.peak_bytes / 1e6


def _spell_time(one: Measurement) -> str:
    return f"{one.seconds * 1e3:.3f}"


def _spell_memory(one: Measurement) -> str:
    return "unknown" if one.peak_bytes is None else f"{_megabytes(one):.1f}"


def _table(
    title: str,
    grid: Grid,
    names: list[str],
    cell: Callable[[Measurement], str],
    gains: dict[str, float | None] | None = None,
) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD, pad_edge=False, caption_justify="right")
    for heading in [*names, *(["Speed-up"] if gains else [])]:
        table.add_column(heading, justify="right")
    for case, row in grid.items():
        cells = [cell(row[name]) if name in row else "-" for name in names]
        if gains:
            cells.append(f"{gains[case]:.2f}x" if gains[case] else "-")
        table.add_row(case, *cells)
    if known := [gain for gain in (gains or {}).values() if gain]:
        table.caption = f"Geometric mean: {statistics.geometric_mean(known):.2f}x"
    return table


def _console() -> Console:
    """A narrow terminal may wrap a line, but no figure is cut short."""
    return Console(highlight=False, markup=False, width=200)


def print_tables(results: Results) -> None:
    console = _console()
    names = _contenders(results)
    console.print(f"{results.hardware}. The speed-up is over the fastest peer.")
    for phase in PASSES:
        if grid := _grid(results, phase):
            gains = {case: _speed_up(row) for case, row in grid.items()}
            console.print(_table(f"{phase.title()}, ms", grid, names, _spell_time, gains))
    if grid := _grid(results, *PASSES):
        console.print(_table("Peak memory, MB", grid, names, _spell_memory))
    console.print(*results.notes, sep="\n", soft_wrap=True)


def print_ranking(results: Results, device: str) -> None:
    """One row for each pass, the lowest speed-up first."""
    rows = [row for phase in PASSES for row in _grid(results, phase).values() if OURS in row]
    rows.sort(key=lambda row: _speed_up(row) or math.inf)
    table = Table("Case", "Pass", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("ms", "Speed-up", "Over", "Of roofline"):
        table.add_column(heading, justify="right")
    table.add_column("Shape")
    for row in rows:
        ours, gain = row[OURS], _speed_up(row)
        peer = min(row.keys() - {OURS}, key=lambda name: row[name].seconds, default="-")
        share = roofline.seconds(ours.case, ours.phase == "backward", device) / ours.seconds
        figures = (_spell_time(ours), f"{gain:.2f}x" if gain else "-", peer, f"{share:.0%}")
        table.add_row(ours.case.title, ours.phase, *figures, ours.case.describe())

    console = _console()
    console.print(f"{results.hardware}. The speed-up is over the fastest peer.", table)
    if gains := [gain for gain in map(_speed_up, rows) if gain]:
        console.print(
            f"Faster in {sum(gain > 1 for gain in gains)} of the {len(gains)} passes that a peer "
            f"ran. Geometric mean: {statistics.geometric_mean(gains):.2f}x"
        )
    console.print(*results.notes, sep="\n", soft_wrap=True)


def write_csv(results: Results, path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["hardware", "case", "pass", "contender", "us", "tflops", "peak_bytes"])
        for one in results.measurements:
            figures = [f"{one.seconds * 1e6:.1f}", f"{one.tflops:.4g}", one.peak_bytes]
            writer.writerow([results.hardware, one.case.title, one.phase, one.contender, *figures])


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    names, cases = _contenders(results), list(_grid(results, *PASSES))
    panels = [
        ("Forward, TFLOP/s", _grid(results, "forward"), lambda one: one.tflops),
        ("Backward, TFLOP/s", _grid(results, "backward"), lambda one: one.tflops),
        ("Peak memory, MB", _grid(results, *PASSES), _megabytes),
    ]
    panels = [panel for panel in panels if panel[1]]
    figure = Figure((12, 1.6 + 0.16 * len(cases) * (len(names) + 1)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for plot, (title, grid, value) in zip(axes, panels, strict=True):
        for place, name in enumerate(names):
            rows = {cases.index(case): row[name] for case, row in grid.items() if name in row}
            heights = [row * (len(names) + 1) + place for row in rows]
            plot.barh(heights, [*map(value, rows.values())], 1, label=name, color=f"C{place}")
        plot.set_title(title)
        plot.locator_params(axis="x", nbins=5)
        plot.spines[["top", "right"]].set_visible(False)
    if any(one.peak_bytes for one in results.measurements):
        axes[-1].set_xscale("log")
    middles = [row * (len(names) + 1) + (len(names) - 1) / 2 for row in range(len(cases))]
    axes[0].set_yticks(middles, cases)
    axes[0].invert_yaxis()
    figure.suptitle(results.hardware)
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=150)
