"""Device-memory traffic of a forward and a backward, read with Nsight Compute (ncu).

The shape is the first paper's: GPT-2 medium, with batch 64, 1024 tokens and 16 heads of size 64.
"""

import argparse
import csv
import shutil
import subprocess
import sys

NAMES = ("tilewise", "cudnn", "fa2", "plain")
METRICS = ("dram__bytes_read.sum", "dram__bytes_write.sum")


def run_once(name):
    import torch

    from tilewise.bench import contenders
    from tilewise.bench.cases import Case
    from tilewise.bench.workload import Workload

    work = Workload(Case("traffic", 64, 1024, 16, 64), "cuda")
    forward = ({"tilewise": contenders.ours} | contenders.PEERS["cuda"])[name](work)
    work.gradients(forward(), False)
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        work.gradients(forward(), False)
        torch.cuda.synchronize()


def traffic(name):
    command = ["ncu", "--csv", "--print-units=base", "--profile-from-start=off"]
    command += ["--clock-control=none", f"--metrics={','.join(METRICS)}"]
    run = subprocess.run(
        [*command, sys.executable, __file__, "--inside", name], capture_output=True, text=True
    )
    rows = list(csv.DictReader(line for line in run.stdout.splitlines() if line.startswith('"')))
    if run.returncode or not rows:
        sys.exit(f"ncu failed:\n{run.stdout}{run.stderr}")
    return sum(float(row["Metric Value"].replace(",", "")) for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contender", choices=NAMES, action="append", help="default: all")
    parser.add_argument("--inside", choices=NAMES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        run_once(arguments.inside)
    elif shutil.which("ncu") is None:
        parser.error("ncu is not on the path; it comes with Nsight Compute")
    else:
        for name in arguments.contender or NAMES:
            print(f"{name:10} {traffic(name) / 1e9:6.2f} GB", flush=True)


if __name__ == "__main__":
    main()
