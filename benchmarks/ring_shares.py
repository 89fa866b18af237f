"""Times each rank's share of a causal ring on one GPU, in turn, and projects to many GPUs.

A share runs the ring's real schedule, kernels and merges. A copy within the GPU stands for each
transfer, and its bytes are counted.
"""

import argparse
import time

import torch

from tilewise._options import Options
from tilewise.distributed._ring import Ring
from tilewise.distributed._schedule import Rule, schedule
from tilewise.distributed._sharding import Sharding
from tilewise.torch._direct import LIBRARY

# Each GPU's nominal rate in one direction, in bytes a second: NVLink 4, and a 400 Gb/s adapter.
LINKS = {"NVLink": 450e9, "InfiniBand": 50e9}
CAUSAL = Options(causal=True)


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Copies:
    """A transport that notes when each step starts on the device, and the bytes that it moves."""

    def __init__(self, data):
        self.data, self.starts, self.bytes = data.flatten(), [], []

    def __call__(self, sends, receives):
        self.mark()
        self.bytes.append(max(sum(x.nbytes for x, _ in side) for side in (sends, receives)))
        for x, _ in receives:
            x.view(-1).copy_(self.data[: x.numel()])
        return []

    def mark(self):
        if self.data.is_cuda:
            self.starts.append(torch.cuda.Event(enable_timing=True))
            self.starts[-1].record()
        else:
            self.starts.append(time.perf_counter())

    def seconds(self):
        pairs = zip(self.starts, self.starts[1:], strict=False)
        return [a.elapsed_time(b) / 1e3 if self.data.is_cuda else b - a for a, b in pairs]


def time_whole(tensors):
    *qkv, grad_out = tensors
    began = now(grad_out.device)
    saved = (*qkv, *LIBRARY.forward(tuple(qkv), CAUSAL, 2))
    LIBRARY.backward((*saved, grad_out, None), CAUSAL, ())
    return now(grad_out.device) - began


def time_share(tensors, ranks, rank):
    """The seconds in all, and each step's seconds and bytes."""
    tokens, device = tensors[0].shape[1], tensors[0].device
    sharding = Sharding(tokens, ranks, "zigzag")
    *qkv, grad_out = (x[:, : sharding.lengths()[rank]] for x in tensors)
    copies = Copies(tensors[1])
    ring = Ring(schedule(sharding, Rule.of(CAUSAL, tokens, None), rank), CAUSAL, copies)
    began = now(device)
    ring.backward(ring.forward(*qkv), grad_out)
    copies.mark()
    return now(device) - began, list(zip(copies.seconds(), copies.bytes, strict=True))


def project(shares, rate):
    """The ranks keep in step, and a step lasts as long as its slowest kernels or transfer."""
    steps = zip(*(steps for _, steps in shares), strict=True)
    return sum(max(max(seconds, size / rate) for seconds, size in step) for step in steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2**18)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--key-heads", type=int, default=4)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    tensors = [
        torch.randn(1, arguments.tokens, heads, 128, dtype=torch.bfloat16, device=arguments.device)
        for heads in (arguments.heads, arguments.key_heads, arguments.key_heads, arguments.heads)
    ]

    time_share(tensors, 8, 3)  # Compiles the kernels and warms the GPU.
    whole = time_whole(tensors)
    print(f"One device, forward and backward: {whole * 1e3:.0f} ms")
    for ranks, timed in ((8, range(8)), (64, (0, 31, 63))):
        rounds = [[time_share(tensors, ranks, rank) for rank in timed] for _ in range(3)]
        shares = [sorted(runs)[1] for runs in zip(*rounds, strict=True)]  # Each rank's median.
        times = [seconds for seconds, _ in shares]
        print(f"{ranks} ranks, shares in ms:", *(f"{seconds * 1e3:.1f}" for seconds in times))
        print(f"  the slowest is {max(times) * ranks / whole:.3f} times an even share")
        for link, rate in LINKS.items():
            seconds = project(shares, rate)
            print(f"  projected on {link}: {seconds * 1e3:.1f} ms, {whole / seconds:.1f}x")


if __name__ == "__main__":
    main()
