"""A call for each family of GPU kernels.

As a script it runs those named, or all, for compute-sanitizer. Inputs are made on the CPU, so that
few other kernels run.
"""

import argparse
import functools
import math
import os

import torch

import checks
import tilewise


def runs_hopper_kernels():
    return torch.cuda.get_device_capability() == (9, 0) and not os.getenv("TILEWISE_GPU_ARCH")


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).cuda()


def indices(values):
    return torch.as_tensor(values).int().cuda()


def training(tokens, dim, rows=None, dtype=torch.bfloat16, **options):
    rows = rows or (2, tokens)
    q, k, v, grad_out = (randn(*rows, heads, dim, dtype=dtype) for heads in (4, 2, 2, 4))

    def call():
        out, lse = tilewise.attention(q, k, v, return_lse=True, **options)
        return out, lse, *tilewise.attention_backward(grad_out, q, k, v, out, lse, **options)

    return call


def packed(tokens):
    offsets = indices([0, 3, 3, tokens, 2 * tokens])
    sides = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return training(tokens, 128, (2 * tokens + 5,), causal=True, **sides)


def crowding():
    """Each thread block takes several tiles, one after another."""
    return {"spare_multiprocessors": torch.cuda.get_device_properties(0).multi_processor_count - 4}


def crowded(tokens, dim):
    return training(tokens, dim, causal=True, **crowding())


def hooks(tokens):
    options = {"softcap": 9.0, "dropout_p": 0.1, "dropout_seed": indices([1, 2]), "window": (99, 9)}
    return training(tokens, 56, alibi_slopes=randn(4), sinks=randn(4), **options)


def masks(tokens):
    mask = (torch.rand(tokens, tokens) < 0.9).tril().cuda()
    blocks = (torch.rand(2 * [-(-tokens // 128)]) < 0.9).cuda()
    return training(tokens, 64, mask=mask, block_mask=blocks, bias=randn(2, 4, tokens, tokens))


def fixed_bias(tokens, dim):
    """With no gradient for the bias, the backward is one kernel."""
    q, k, v, grad_out = (randn(2, tokens, 4, dim) for _ in range(4))
    options = {"bias": randn(4, tokens, tokens), **crowding()}

    def call():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = tilewise.attention(*leaves, **options)
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    return call


def in_parts(tokens):
    q, k, v = (randn(1, length, 1, 64) for length in (130, 10 * tokens, 10 * tokens))
    return lambda: tilewise.attention(q, k, v, return_lse=True)


def serving(tokens, queries=1, dim=128, heads=8, page=0, dtype=torch.bfloat16, **options):
    lengths, pages = [4 * tokens - queries, 5, tokens], -(-4 * tokens // (page or 1))
    slots, key_heads = ((3 * pages, page) if page else (3, 4 * tokens)), 1 if dim == 576 else 2
    q, k = randn(3, queries, heads, dim), randn(*slots, key_heads, dim, dtype=dtype)
    options |= {"seqused_k": indices(lengths), "causal": True, "return_lse": True}
    if page:
        options["page_table"] = indices(torch.randperm(3 * pages).view(3, pages))
    if dim == 576:
        return lambda: tilewise.attention(q, k, k[..., :512], **options)
    v = randn(*k.shape, dtype=dtype)
    options |= {name: randn(3, queries, key_heads, dim) for name in ("new_k", "new_v")}
    options |= {name: randn(4 * tokens, 32) for name in ("rotary_cos", "rotary_sin")}
    return lambda: tilewise.attention(q, k, v, **options)


def eight_bit(tokens, dtype, **options):
    qkv = [randn(2, tokens, heads, 128, dtype=dtype) for heads in (8, 1, 1)]
    return lambda: tilewise.attention(*qkv, causal=True, return_lse=True, **options)


def merge(tokens):
    outs, lses = randn(3, 2, tokens, 4, 64), randn(3, 2, 4, tokens, dtype=torch.float32)
    return lambda: tilewise.merge(outs, lses)


# Each takes a length, and gives a function that returns the same tensors every time.
FAMILIES = {
    "64": functools.partial(training, dim=64),
    "128-packed": packed,
    "250": functools.partial(training, dim=250, causal=True),  # It goes through copies.
    "512": functools.partial(training, dim=512, causal=True),
    "float32": functools.partial(training, dim=32, dtype=torch.float32),
    "64-crowded": functools.partial(crowded, dim=64),
    "128-crowded": functools.partial(crowded, dim=128),
    "hooks": hooks,
    "masks": masks,
    "64-bias": functools.partial(fixed_bias, dim=64),
    "128-bias": functools.partial(fixed_bias, dim=128),
    "parts": in_parts,
    "prefill": functools.partial(serving, queries=150, page=16),
    "decode": serving,
    "decode-window": functools.partial(serving, window=(150, 0)),
    "decode-float8": functools.partial(serving, page=16, dtype=torch.float8_e4m3fn),
    "latent": functools.partial(serving, dim=576, heads=64, page=64),
    "merge": merge,
    "float8": functools.partial(eight_bit, dtype=torch.float8_e4m3fn),
    "8bit": functools.partial(eight_bit, dtype=torch.bfloat16, precision="8bit"),
}

SHORT = 200  # Tokens: more than one tile, and few enough for a sanitizer.


def available():
    return [name for name in FAMILIES if name != "8bit" or runs_hopper_kernels()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--share", default="0/1", help="i/n runs every n-th family, from the i-th")
    arguments = parser.parse_args()
    first, step = map(int, arguments.share.split("/"))
    for name in (arguments.names or available())[first::step]:
        # initcheck does not see the copy engine's stores. NaN shows what they left out.
        with checks.wrapped_allocators(lambda x: x.fill_(math.nan) if x.is_floating_point() else x):
            results = [x.cpu() for x in FAMILIES[name](SHORT)()]
        assert not any(x.isnan().any() for x in results), name
        print("ran", name, flush=True)
