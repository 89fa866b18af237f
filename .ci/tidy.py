"""Runs clang-tidy on the kernels, and on every file of the project that a build compiles."""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("src", "python", "tests", "examples")

# The build's flags are for another compiler, which does its own warning.
FOREIGN_FLAGS = ("-w", "-Qunused-arguments")


def host_commands(build: Path) -> dict[Path, list[str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    # clang-tidy's wheel has no omp.h. g++'s has one attribute that clang cannot read.
    own_headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    flags = [*FOREIGN_FLAGS, f"-idirafter{own_headers}", "-D__malloc__(...)=__malloc__"]
    common = ["-p", str(build), *(f"--extra-arg={flag}" for flag in flags)]
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    return {
        path: [*common, *without_precompiled_headers(command)]
        for path, command in commands.items()
        if any(path.is_relative_to(ROOT / folder) for folder in FOLDERS)
    }


def without_precompiled_headers(command: str) -> list[str]:
    words = shlex.split(command)
    return [f"--removed-arg={word}" for word in words if word == "-include" or "cmake_pch" in word]


def kernel_commands() -> dict[Path, list[str]]:
    flags = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudainc", "-nocudalib"]
    flags += ["-std=c++20", "-w", f"-I{ROOT}/src", f"-I{ROOT}/include"]
    flags += ["-include", f"{ROOT}/.ci/nvrtc_builtins.h"]
    return {path: ["--", *flags] for path in sorted(ROOT.glob("src/kernels/**/*.cuh"))}


def passes(path: Path, arguments: list[str]) -> bool:
    run = subprocess.run(
        ["clang-tidy", "--quiet", path, *arguments], capture_output=True, text=True
    )
    if run.returncode != 0:
        print(run.stdout or run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("only", type=Path, nargs="*", help="files or folders (default: all)")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_intermixed_args()

    commands = {
        path: arguments
        for path, arguments in (host_commands(options.build) | kernel_commands()).items()
        if any(path.is_relative_to(only.resolve()) for only in options.only or [ROOT])
    }
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = sum(pool.map(passes, commands, commands.values()))
    print(f"clang-tidy: {passed} of {len(commands)} files pass")
    return 0 if passed == len(commands) > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
