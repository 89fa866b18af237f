"""Show what runs on this machine, and why."""

import argparse
import contextlib
import json
import platform
from pathlib import Path

from tilewise import _core


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    facts = {
        "tilewise": f"{_core.version()}, {Path(_core.__file__).parent}",
        "Python": platform.python_version(),
        "PyTorch": "not installed",
    }
    # Importing PyTorch first gives the compiler and the thread count that its programs get.
    with contextlib.suppress(ImportError):
        import torch

        facts["PyTorch"] = torch.__version__
    facts |= _core.describe_system()

    if options.json:
        print(json.dumps(facts, indent=2))
    else:
        width = max(map(len, facts))
        for topic, text in facts.items():
            print(f"{topic:{width}}  {text}")
    return 0
