"""Peak memory of a forward and a backward against length: batch 16, 8 heads of size 64."""

import argparse
from functools import partial

from tilewise.bench import contenders
from tilewise.bench.cases import Case
from tilewise.bench.memory import peak_bytes
from tilewise.bench.workload import Workload

RIVALS = {
    "tilewise": contenders.ours,
    "pytorch": partial(contenders.sdpa, None),
    "plain": contenders.plain,
}


def mebibytes(contender, work):
    try:
        forward = contender(work)
    except contenders.UnfitError:
        return "too large"
    peak = peak_bytes(lambda: work.gradients(forward(), False), work.q.device.type)
    return f"{peak / 2**20:.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[512, 1024, 2048, 4096, 16384])
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    print(*(f"{title:>10}" for title in ("tokens", *RIVALS)))
    for tokens in arguments.lengths:
        work = Workload(Case("memory", 16, tokens, 8, 64), arguments.device)
        print(f"{tokens:10}", *(f"{mebibytes(rival, work):>10}" for rival in RIVALS.values()))


if __name__ == "__main__":
    main()
