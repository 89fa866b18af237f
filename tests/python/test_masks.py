"""Mask and bias tensors and block masks, against float64 and PyTorch's math back end."""

import functools
import math
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import checks
import reference
import tilewise
from cases import restride
from checks import assert_same_bits, check, on_devices, randn
from tilewise.torch import scaled_dot_product_attention

BF16 = torch.bfloat16


def inputs(device, queries=200, keys=330, dtype=BF16, dim=64):
    q = randn(2, queries, 4, dim, device=device, dtype=dtype)
    return q, *randn(2, 2, keys, 2, dim, device=device, dtype=dtype)


def random_layout(pick, x):
    """The same values, or some of them broadcast, in other strides."""
    x = x[tuple(pick.choice([slice(None), slice(None), slice(1)]) for _ in x.shape)]
    kind = pick.choice(["contiguous", "contiguous", "transposed", "misaligned", "sliced"])
    x = x.mT.contiguous().mT if kind == "transposed" else x.contiguous()
    if kind == "misaligned":
        x = torch.cat((x.flatten()[:1], x.flatten()))[1:].view(x.shape)
    if kind == "sliced":
        x = torch.cat((x, x[..., :3]), -1)[..., : x.shape[-1]]
    while x.dim() > 1 and len(x) == 1 and pick.random() < 0.5:
        x = x[0]
    return x


def patchy_mask(pick, shape):
    """Hidden, full and partial regions, whose edges ignore the tiles'."""
    size = pick.choice([50, 128, 150])
    share = torch.randint(3, (*shape[:-2], *(-(-n // size) for n in shape[-2:]))) / 2
    return torch.rand(shape) < reference.expand_blocks(share, size, *shape[-2:])


def on(device, x):
    """Keeps strides and misalignment."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.mark.parametrize(
    "kind", ["mask", "bias", "float32 bias", "bias with -inf", "blocks", "all"]
)
@pytest.mark.parametrize("seed", range(5))
def test_random_calls(device, kind, seed):
    pick = random.Random(f"{kind} {seed}")
    queries, keys = pick.choice([1, 64, 129, 200, 300]), pick.choice([7, 128, 255, 330, 512])
    shape = (2, 4, queries, keys)
    options = pick.choice([{}, {}, {"causal": True}, {"window": (70, 30)}])
    if kind in ("mask", "all"):
        options["mask"] = on(device, random_layout(pick, patchy_mask(pick, shape)))
    if "bias" in kind or kind == "all":
        bias = randn(*shape, dtype=torch.float32 if "float32" in kind else BF16)
        if "-inf" in kind:
            bias = bias.masked_fill(~patchy_mask(pick, shape), -math.inf)
        options["bias"] = on(device, random_layout(pick, bias))
    if kind in ("blocks", "all"):
        size = options["block_size"] = pick.choice([(128, 128), (64, 256), (16, 16), (50, 33)])
        grid = torch.rand(2, 4, -(-queries // size[0]), -(-keys // size[1])) < 0.6
        options["block_mask"] = grid[: pick.randint(1, 2), : pick.choice([1, 4])].to(device)
    label = f"{kind} {seed}: " + str({k: getattr(x, "shape", x) for k, x in options.items()})
    grad_lse = torch.randn(shape[:3]).to(device) if seed == 0 else None
    check(*inputs(device, queries, keys), None, grad_lse, label=label, strict=False, **options)


@on_devices((torch.float16, torch.float32, torch.float64), (torch.float16, torch.float32))
def test_with_every_other_option(device, dtype):
    slopes, sinks = 0.02 * torch.rand(4).to(device), torch.randn(4).to(device)
    options = {"softcap": 8.0, "alibi_slopes": slopes, "sinks": sinks, "causal": True}
    options |= {
        "dropout_p": 0.2,
        "dropout_seed": 3,
        "bias": randn(4, 200, 330, device=device, dtype=dtype),
    }
    mask = (torch.rand(2, 1, 200, 330) < 0.7).to(device)
    check(*inputs(device, dtype=dtype), mask=mask, strict=False, **options)


@pytest.mark.parametrize("dim", [128, 256])
def test_head_sizes(device, dim):
    mask = patchy_mask(random.Random(dim), (2, 1, 200, 330)).to(device)
    bias = randn(4, 200, 330, device=device)
    check(*inputs(device, dim=dim), mask=mask, bias=bias, strict=False)


@pytest.mark.parametrize("dim", [64, 128])
def test_a_bias_with_no_gradient(device, dim):
    """A GPU then has one backward kernel, and copies the bias in blocks if its rows are aligned."""
    for queries, keys, options in [
        (200, 328, {}),
        (333, 8, {}),
        (130, 264, {"window": (70, 30)}),
        (300, 136, {"causal": True}),
    ]:
        room = torch.full((2, 4, queries + 1, keys + 8), math.nan, device=device, dtype=BF16)
        bias = room[..., :queries, :keys].copy_(randn(2, 4, queries, keys))
        for given in (bias, bias[0, :, :1]):
            attend = functools.partial(checks.native, bias=given, **options)
            qkv = inputs(device, queries, keys, dim=dim)
            check(*qkv, attend=attend, bias=given, strict=False, **options)


def test_a_padding_mask(device):
    mask = torch.arange(330) < torch.tensor([330, 97]).view(2, 1, 1, 1)
    q, k, v = (restride(x, "heads first") for x in inputs(device))
    results = check(q, k, v, mask=mask.to(device))
    assert not results["dk"][1, 97:].any() and not results["dv"][1, 97:].any()


def test_an_expanded_bias_has_a_whole_gradient(device):
    check(*inputs(device), bias=randn(200, 330, device=device).expand(2, 4, -1, -1), strict=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 1, 1), BF16),  # Its terms cancel, so rounding each would show.
        *((shape, torch.float32) for shape in [(4, 200, 330), (2, 1, 1, 330), (200, 330)]),
    ],
)
def test_a_shared_bias_has_the_same_gradient_in_any_order(shape, dtype):
    q, k, v = inputs("cuda")
    grad_out, bias = randn(*q.shape, device="cuda"), randn(*shape, device="cuda", dtype=dtype)
    gradients = functools.partial(checks.differentiate, checks.native, q, k, v, grad_out, bias=bias)
    with checks.poisoned_allocator():  # It asks for deterministic algorithms.
        in_order = gradients()["dbias"]
    torch.testing.assert_close(gradients()["dbias"], in_order, rtol=2**-7, atol=5e-4)


def test_a_row_of_false_gives_zeros(device):
    mask = torch.ones(200, 330, dtype=torch.bool, device=device)
    mask[3] = mask[128:] = False
    results = check(*inputs(device), mask=mask)
    assert not results["out"][:, 3].any() and not results["dq"][:, 128:].any()
    assert results["lse"][..., 3].isneginf().all()


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_rows_of_extreme_biases(device, dtype):
    bias = randn(200, 330, device=device, dtype=dtype)
    bias[0], bias[1] = -math.inf, torch.finfo(dtype).min
    bias[2, :300] = bias[128:] = torch.finfo(dtype).min
    q, k, v = inputs(device)
    results = check(q, k, v, bias=bias, strict=False)
    assert not results["out"][:, 0].any() and not results["dbias"][0].any()
    mean = v.float().mean(1).repeat_interleave(2, 1)
    for row in (1, 199):
        torch.testing.assert_close(results["out"][:, row].float(), mean, atol=2e-3, rtol=1e-2)


@pytest.mark.gpu
def test_a_mask_of_more_than_2_to_the_32_elements():
    tokens = 73728
    mask = torch.zeros(tokens, tokens, dtype=torch.bool, device="cuda")
    mask[-100:, -300:] = torch.rand(100, 300, device="cuda") < 0.5
    q, k, v = checks.random_qkv("cuda", shape=(1, tokens, 1, 64))
    out = tilewise.attention(q, k, v, mask=mask)
    corner = (q[:, -100:].float(), k[:, -300:].float(), v[:, -300:].float())
    expected = reference.attention(*corner, mask=mask[-100:, -300:])[0]
    torch.testing.assert_close(out[:, -100:].float(), expected, atol=1e-2, rtol=1e-2)
    assert not out[:, :-100].any()


@pytest.mark.gpu
def test_no_memory_for_every_score():
    tokens = 16384
    q, k, v = checks.random_qkv("cuda", shape=(1, tokens, 2, 64))
    mask = torch.arange(tokens, device="cuda") < 9000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    checks.differentiate(
        tilewise.attention, q, k, v, q, mask=mask, bias=randn(tokens, device="cuda")
    )
    assert torch.cuda.max_memory_allocated() - before < tokens**2 / 2


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_a_new_mask():
    qkv, mask = inputs("cuda"), torch.zeros(200, 330, dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tilewise.attention(*qkv, mask=mask)
    graph.replay()
    mask.copy_(patchy_mask(random.Random(0), mask.shape))
    graph.replay()
    assert_same_bits(out, tilewise.attention(*qkv, mask=mask))


def pytorch(q, k, v, bias=None, mask=None, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask if bias is None else bias, **keywords)


def ours(q, k, v, bias=None, mask=None, **keywords):
    return scaled_dot_product_attention(q, k, v, mask if bias is None else bias, **keywords)


def test_sdpa_over_ranks_broadcasts_and_strides():
    pick = random.Random(0)
    for _ in range(200):
        leading = [pick.randint(1, 3) for _ in range(pick.randint(0, 4))]
        queries, keys = pick.randint(1, 12), pick.randint(1, 12)
        q = torch.randn(*leading, queries, 8, dtype=torch.float64)
        k, v = torch.randn(2, *(pick.choice([1, n, n]) for n in leading), keys, 8, dtype=q.dtype)
        bias = torch.randn(*leading, queries, keys, dtype=q.dtype)
        bias[..., 0, :] = pick.choice([0, -math.inf, torch.finfo(q.dtype).min])
        given = pick.choice([{"bias": bias}, {"mask": bias > 0}])
        given = {name: random_layout(pick, x) for name, x in given.items()}
        grad_out = torch.randn_like(q)
        with checks.poisoned_allocator():
            actual = checks.differentiate(ours, q, k, v, grad_out, **given)
        torch.testing.assert_close(
            actual, checks.differentiate(pytorch, q, k, v, grad_out, **given)
        )


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_sdpa_with_groups_causality_and_autocast(device, name):
    bias = randn(2, 1, 200, 330, device=device)
    given = bias > -1 if name == "mask" else bias

    def attend(*qkv):
        with torch.autocast(device, BF16):
            heads_first = (x.transpose(1, 2).float() for x in qkv)
            out = scaled_dot_product_attention(*heads_first, given, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    check(
        *inputs(device), attend=attend, strict=False, causal=True, align="top_left", **{name: given}
    )


def test_sdpa_never_copies_a_mask():
    q, mask = torch.randn(2, 3, 1, 512, 8), torch.rand(2, 1, 1, 512, 512) < 0.5
    with torch.profiler.profile(profile_memory=True) as profile:
        scaled_dot_product_attention(q, q, q, mask)
    assert max(event.cpu_memory_usage for event in profile.events()) < 512 * 512


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)])
def test_empty_inputs(device, shape):
    batch, heads, queries, keys = shape
    q, k = (randn(batch, n, heads, 64, device=device) for n in (queries, keys))
    bias = randn(*(min(n, 1) for n in shape[2:]), device=device)
    with checks.poisoned_allocator():
        results = checks.differentiate(tilewise.attention, q, k, k, q, bias=bias, mask=bias > 0)
    assert not any(x.any() for x in results.values())


def test_compile_export_vmap_and_func():
    q, k, v = inputs("cpu", 9, 12, torch.float64, 8)
    mask, biases = torch.rand(9, 12) < 0.8, torch.randn(3, 4, 9, 12, dtype=torch.float64)

    class Attend(torch.nn.Module):
        def forward(self, q, k, v, bias):
            return tilewise.attention(q, k, v, bias=bias, mask=mask)

    expected = checks.differentiate(Attend(), q, k, v, q, bias=biases[0])
    exported = torch.export.export(Attend(), (q, k, v), {"bias": biases[0]}).module()
    for attend in (torch.compile(Attend(), fullgraph=True, backend="aot_eager"), exported):
        torch.testing.assert_close(
            checks.differentiate(attend, q, k, v, q, bias=biases[0]), expected
        )
    gradients = torch.vmap(torch.func.grad(lambda bias: (Attend()(q, k, v, bias) * q).sum()))(
        biases
    )
    torch.testing.assert_close(gradients[0], expected["dbias"])


def test_the_explicit_backward_and_numpy():
    q, k, v = inputs("cpu", 9, 12, torch.float64, 8)
    options = {"bias": torch.randn(4, 1, 12, dtype=torch.float64), "mask": torch.rand(9, 12) < 0.8}
    expected = checks.differentiate(checks.native, q, k, v, q, **options)
    for convert in (torch.clone, torch.Tensor.numpy):
        qkv, keywords = [convert(x) for x in (q, k, v)], {n: convert(x) for n, x in options.items()}
        out, lse = checks.native(*qkv, **keywords)
        found = tilewise.attention_backward(
            qkv[0], *qkv, out, lse - 1, lse_residual=0 * lse + 1, **keywords
        )
        for name, x in zip(("dq", "dk", "dv", "dbias"), found, strict=True):
            torch.testing.assert_close(torch.as_tensor(x), expected[name])


MISTAKES = {
    "shape": ({"bias": torch.ones(3, 200, 330)}, r"broadcast to \[2, 4, 200, 330\].*\[3, 200"),
    "float mask": ({"mask": torch.ones(330)}, "mask must be bool .a float mask is a bias"),
    "bool bias": ({"bias": torch.ones(330).bool()}, "bias must be float16"),
    "grid": ({"block_mask": torch.ones(2, 2).bool()}, r"broadcast to \[2, 4, 2, 3\]"),
    "block size": ({"block_mask": torch.ones(1).bool(), "block_size": 0}, "must be positive"),
    "meta": ({"bias": torch.ones(1, device="meta")}, "must be on one device"),
    "lengths": ({"bias": torch.ones(1), "seqused_k": torch.ones(2).int()}, "offsets or lengths"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(mistake):
    keywords, message = MISTAKES[mistake]
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        tilewise.attention(*inputs("cpu"), **keywords)
