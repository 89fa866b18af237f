"""Measure speed and peak memory beside the installed peers and plain attention."""

import argparse
import importlib.util
from pathlib import Path

from tilewise.bench import cases, sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="a suite, a case, or a pattern such as 'dense/d128-*' or '*' (default: a quick few)",
    )
    parser.add_argument("--sweep", type=int, metavar="N", help="rank N random cases instead")
    parser.add_argument("--seed", type=int, help="of the sweep (default: 0)")
    parser.add_argument("--list", action="store_true", help="list the cases and run nothing")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda, if there is one")
    parser.add_argument(
        "--against",
        type=lambda names: names.split(","),
        metavar="NAME,...",
        help="the peers to run (default: all that can)",
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    _check_setup(options)
    import torch

    from tilewise.bench import contenders, report, runner

    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = _choose(options, device)
        rivals = contenders.select(device, options.against)
    except LookupError as error:
        options.refuse(error.args[0])
    if options.list:
        print(*(f"{case.title:34}{case.describe()}" for case in chosen), sep="\n")
        return 0
    if device == "cuda" and not torch.cuda.is_available():
        options.refuse("PyTorch finds no GPU; `tilewise info` may say why")

    results = runner.run_all(chosen, rivals, device)
    if options.sweep:
        report.print_ranking(results, device)
    else:
        report.print_tables(results)
    if options.csv:
        report.write_csv(results, options.csv)
    if options.plot and results.measurements:
        report.draw(results, options.plot)
    return 0 if results.sound else 1


def _choose(options: argparse.Namespace, device: str) -> list[cases.Case]:
    if options.sweep is None:
        if options.seed is not None:
            options.refuse("--seed needs --sweep")
        return cases.select(device, options.cases or (["*"] if options.list else []))
    if options.sweep < 1:
        options.refuse(f"--sweep needs at least one case, but is {options.sweep}")
    if options.cases:
        options.refuse(f"--sweep draws its own cases, so it cannot run {options.cases[0]!r}")
    return sweep.draw(device, options.sweep, options.seed or 0)


def _check_setup(options: argparse.Namespace) -> None:
    """Find now what would otherwise fail after all the measuring."""
    for package in ("torch", "rich", *(["matplotlib"] if options.plot else [])):
        if importlib.util.find_spec(package) is None:
            options.refuse(f"this needs {package}: pip install torch rich matplotlib")
    for path in filter(None, (options.csv, options.plot)):
        if path.is_dir() or not path.parent.is_dir():
            options.refuse(f"cannot write {path}: name a file in a folder that exists")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        options.refuse(f"the plot must be a .png, .svg or .pdf file, but is {options.plot}")
