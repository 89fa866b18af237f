"""The host's microseconds for an eager GPU call that is too small for the device's time to matter.

Each figure is the least of several rounds, in which tilewise and PyTorch take turns.
"""

import time
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import tilewise
from tilewise import flash_attn, flash_attn_interface
from tilewise.torch import scaled_dot_product_attention as sdpa

ROUNDS, CALLS = 15, 30
TOKENS_FIRST, HEADS_FIRST, PACKED = (2, 64, 4, 64), (2, 4, 64, 64), (128, 4, 64)


def pytorch_flash(q, k, v, offsets=None, dropout_p=0.0):
    return torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, 64, 64, dropout_p, False, False
    )[0]


def cases():
    """By name: the inputs' shape, tilewise's call and PyTorch's."""
    offsets = torch.tensor([0, 64, 128], dtype=torch.int32, device="cuda")
    bias = torch.randn(1, 4, 64, 64, dtype=torch.bfloat16, device="cuda")
    padding = torch.ones(2, 1, 1, 64, dtype=torch.bool, device="cuda")
    return {
        "tilewise.attention": (TOKENS_FIRST, tilewise.attention, pytorch_flash),
        "flash_attn": (TOKENS_FIRST, flash_attn.flash_attn_func, pytorch_flash),
        "flash_attn_interface": (TOKENS_FIRST, flash_attn_interface.flash_attn_func, pytorch_flash),
        "scaled_dot_product_attention": (HEADS_FIRST, sdpa, pytorch_sdpa),
        "Packed": (
            PACKED,
            partial(tilewise.attention, cu_seqlens_q=offsets, cu_seqlens_k=offsets),
            partial(pytorch_flash, offsets=offsets),
        ),
        "Dropout": (
            TOKENS_FIRST,
            *(partial(attend, dropout_p=0.1) for attend in (tilewise.attention, pytorch_flash)),
        ),
        "Bias": (HEADS_FIRST, *(partial(f, attn_mask=bias) for f in (sdpa, pytorch_sdpa))),
        "Padding": (HEADS_FIRST, *(partial(f, attn_mask=padding) for f in (sdpa, pytorch_sdpa))),
    }


def passes(attend, shape):
    qkv = torch.randn(3, *shape, dtype=torch.bfloat16, device="cuda").unbind()
    leaves = [x.clone().requires_grad_() for x in qkv]
    return (
        partial(attend, *qkv),
        partial(attend, *leaves),
        lambda: torch.autograd.grad(attend(*leaves), leaves, qkv[0]),
    )


def microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    print("| tilewise / PyTorch | Forward | Recording a gradient | Forward and backward |")
    print("|---|---|---|---|")
    for name, (shape, *contenders) in cases().items():
        cells = []
        for pair in zip(*(passes(attend, shape) for attend in contenders), strict=True):
            rounds = [[microseconds(call) for call in pair] for _ in range(ROUNDS)]
            cells.append(" / ".join(f"{min(times):.1f}" for times in zip(*rounds, strict=True)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
