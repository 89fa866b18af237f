"""Runs each family of GPU kernels under each tool of NVIDIA's compute-sanitizer."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TOOLS = ("racecheck", "initcheck", "memcheck", "synccheck")
ARCHITECTURES = ("own", "sm_86")  # The GPU's own kernels, and those for the least shared memory.


def passes(architecture, tool, share, shares):
    command = [sys.executable, Path(__file__).with_name("families.py"), f"--share={share}/{shares}"]
    if tool:
        options = ["--error-exitcode=1", "--print-limit=5", "--show-backtrace=device"]
        command = ["compute-sanitizer", f"--tool={tool}", *options, *command]
    environment = os.environ | {
        "TILEWISE_GPU_ARCH": "" if architecture == "own" else architecture,
        "TILEWISE_SANITIZER": "1",
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # Each tensor is then an allocation of its own.
    }
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    clean = run.returncode == 0 and "Race reported" not in run.stdout  # Warnings count too.
    title = f"{tool or 'no tool'}, {architecture} kernels, {share + 1} of {shares}"
    if not clean:
        print(f"{title}: FAILED\n{run.stdout}{run.stderr}", flush=True)
    elif tool:
        print(f"{title}: clean", flush=True)
    return clean


def all_pass(architectures, tools, shares):
    jobs = [
        (architecture, tool, share, shares(tool))
        for tool in tools
        for architecture in architectures
        for share in range(shares(tool))
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(passes, *zip(*jobs, strict=True))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=TOOLS, help=f"of {', '.join(TOOLS)}")
    parser.add_argument("--architectures", nargs="+", default=ARCHITECTURES)
    arguments = parser.parse_args()
    # A first round fills the kernel cache, so that the tools do not each compile everything.
    if not all_pass(arguments.architectures, [None], lambda _: 8):
        return 1
    clean = all_pass(
        arguments.architectures, arguments.tools, lambda tool: 5 if tool == "racecheck" else 1
    )
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
