"""Score and mask functions, and tilewise.torch.flex_attention."""

import functools
import math
import runpy
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as pytorch

import checks
import reference
import tilewise
from checks import check, randn
from tilewise._options import Masks
from tilewise.torch import flex_attention
from tilewise.torch._tracing import with_functions


def inputs(device, queries=200, keys=330, dtype=torch.bfloat16, dim=64):
    q = randn(2, queries, 4, dim, device=device, dtype=dtype)
    return q, *randn(2, 2, keys, 2, dim, device=device, dtype=dtype)


def small_inputs():
    return inputs("cpu", 11, 14, torch.float64, 8)


def through_flex(score_mod=None, block_mask=None):
    def attend(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        out, lse = flex_attention(*heads_first, score_mod, block_mask, None, True, True)
        return out.transpose(1, 2), lse

    return attend


def t5_bias(score, b, h, q_idx, kv_idx, table):
    distance = (q_idx - kv_idx).abs()
    far = 8 + (torch.log(distance.clamp(min=1) / 8) / math.log(130 / 8) * 8).long()
    bucket = torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (kv_idx > q_idx)
    return score + table[bucket, h]


# Each with the shape of the tensor that it captures.
SCORE_MODS = {
    "T5 bias": (t5_bias, (32, 4)),
    "learned slopes": (lambda s, b, h, i, j, table: s - 0.01 * table[h] * (i - j).abs(), (4,)),
    "gate": (lambda s, b, h, i, j, table: s * table[b, i].sigmoid() + table[b, -1 - j], (2, 330)),
    "softcap": (lambda s, b, h, i, j: 3 * torch.tanh(s / 3), None),
    "-inf": (lambda s, b, h, i, j: torch.where((i > 2) & (j % 3 != i % 3), s, -math.inf), None),
    "integers": (
        lambda s, b, h, i, j: s + ((i - j) // 7 % 5 + ((i * 2**40 + j) >> 39 & 3 ^ j % 2)) / 4,
        None,
    ),
    "functions": (
        lambda s, b, h, i, j: s.atan() + (s * s + 1).log() + (-s.abs()).exp() * (0.1 * j).sin(),
        None,
    ),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_functions(device, name):
    score_mod, shape = SCORE_MODS[name]
    table = {} if shape is None else {"table": torch.randn(shape).to(device)}
    check(*inputs(device), score_mod=score_mod, strict=False, **table)


def mask_mods(device):
    document = (torch.arange(330) // torch.tensor([[70], [300]])).to(device)
    prefix = torch.tensor([150, 3], dtype=torch.int32, device=device)
    return {
        "documents": lambda b, h, i, j: (document[b, i] == document[b, j]) & (j <= i),
        "prefix LM": pytorch.or_masks(lambda b, h, i, j: j < prefix[b], lambda b, h, i, j: j <= i),
        "neighbourhood": lambda b, h, i, j: ((i // 20 - j // 20).abs() <= h) & (i % 20 > j % 20),
    }


@pytest.mark.parametrize("name", ["documents", "prefix LM", "neighbourhood"])
def test_mask_functions_alone_and_with_blocks(device, name):
    mask_mod = mask_mods(device)[name]
    check(*inputs(device), mask_mod=mask_mod, strict=False)
    for size in (128, (32, 64)):
        blocks = pytorch.create_block_mask(mask_mod, 2, 4, 200, 330, device, size)
        check(*inputs(device), attend=through_flex(None, blocks), mask_mod=mask_mod, strict=False)


def test_what_only_a_mask_function_reads_has_no_gradient(device):
    qkv = inputs(device)
    cut = torch.full((4,), 150.5, device=device, requires_grad=True)

    def attend(*qkv):
        return checks.native(*qkv, mask_mod=lambda b, h, i, j: j < cut[h])

    check(*qkv, attend=attend, mask_mod=lambda b, h, i, j: j <= 150, strict=False)
    attend(*qkv)[0].sum().backward()
    assert not cut.grad.any()


def test_shared_gradients_in_deterministic_mode(device):
    qkv = inputs(device)
    bias = randn(4, 1, 330, device=device).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        found = [torch.autograd.grad(tilewise.attention(*qkv, bias=bias).sum(), bias) for _ in "ab"]
        with pytest.raises(RuntimeError, match="not deterministic"):
            tilewise.attention(*qkv, score_mod=lambda s, b, h, i, j: s + bias[h, 0, j])
    finally:
        torch.use_deterministic_algorithms(False)
    checks.assert_same_bits(*found)


def test_full_blocks_skip_the_function_and_unlisted_ones_are_hidden(device):
    def even(b, h, i, j):
        return j % 2 == 0

    lists = ([1, 0], [[2, 9, 9], [9, 9, 9]], [1, 2], [[0, 9, 9], [2, 1, 9]])
    lists = [torch.tensor(x, dtype=torch.int32, device=device)[None, None] for x in lists]
    blocks = types.SimpleNamespace(BLOCK_SIZE=(128, 128), seq_lengths=(200, 330), mask_mod=even)
    blocks.kv_num_blocks, blocks.kv_indices, blocks.full_kv_num_blocks, blocks.full_kv_indices = (
        lists
    )
    mask = torch.zeros(200, 330, dtype=torch.bool, device=device)
    mask[:128, :128] = mask[:128, 256::2] = mask[128:, 128:] = True
    check(*inputs(device), attend=through_flex(None, blocks), mask=mask, strict=False)

    blocks.kv_num_blocks[..., 1] = 1
    with pytest.raises(ValueError, match=r"3 blocks, but the block mask gives sequence 0 block 9"):
        through_flex(None, blocks)(*inputs(device))[0].cpu()
        tilewise.check_device_errors()


WEIGHTS = torch.linspace(-1, 1, 60, dtype=torch.float64).view(3, 4, 5)
HALF, SMALL = torch.tensor(0.5, dtype=torch.float64), torch.arange(14, dtype=torch.int16)

# s is the score, and n is an integer of either sign.
EXPRESSIONS = [
    lambda s, n: 1 - s + 2 / (3 + s * s) + (-s) ** 3 + 2**s + 1.5**s + (s * s + 1) ** 0.3,
    lambda s, n: HALF * s + (HALF - s) / HALF + HALF / (s.square() + 1) + HALF**s + (n > HALF),
    lambda s, n: torch.add(s, n, alpha=2) / 9 + torch.sub(s, 1) + torch.mul(input=s, other=s).neg(),
    lambda s, n: n // 3 + n % 3 + n // -4 + n % -4 + 7 // (n * n + 1) + n // 0.37 + s % 0.7,
    lambda s, n: torch.div(n, 3, rounding_mode="trunc") + torch.fmod(n, -3) + s.fmod(0.4),
    lambda s, n: (
        (3 * s).floor() + (3 * s).ceil() + (3 * s).trunc() + (n / 2).round() + (3 * s).long()
    ),
    lambda s, n: (n & 5) + (n | 2) + (n ^ 3) + ~n + (n << 1) + (n >> 1) + 2 ** n.clamp(0, 3),
    lambda s, n: (
        ((n > 0) & (n <= 3) | (n == -2) ^ ~(n >= 5)) * s + ~((n > 0) * (n != 2) + (n < -3))
    ),
    lambda s, n: (
        torch.logical_and(n, s > 0).float() + n.logical_not() + torch.logical_or(n < 0, n > 4)
    ),
    lambda s, n: (
        torch.maximum(s, -s / 2) + torch.min(s, HALF) + s.clamp(-0.2, 0.3) + s.clamp_min(0)
    ),
    lambda s, n: torch.where(n > 0, s, 0.1) + s.where(n < 2, -s) + s.masked_fill(n == 1, -3),
    lambda s, n: s.exp() + s.exp2() + s.abs().log1p() + (s * s + 1).log2() + (s * s + 1).log10(),
    lambda s, n: (s * s + 1).sqrt() + torch.rsqrt(s * s + 2) + (s * s + 3).reciprocal() + abs(s),
    lambda s, n: s.sin() + s.cos() + (s / 9).tan() + s.tanh() + torch.special.erf(s) + s.sign(),
    lambda s, n: functional.relu(s) + functional.leaky_relu(s, 0.2) + functional.softplus(s, 2),
    lambda s, n: functional.gelu(s) + functional.gelu(s, approximate="tanh") + functional.silu(s),
    lambda s, n: functional.logsigmoid(s) + torch.sigmoid(s) + s.isnan() + s.isfinite() * s,
    lambda s, n: n.to(s.dtype) / 4 + torch.zeros_like(s) + s.new_ones(()) * s + n.bool().type_as(s),
    lambda s, n: (
        torch.full_like(s, torch.finfo(s.dtype).eps) + torch.tensor(2, device=s.device) * s
    ),
    lambda s, n: (
        WEIGHTS[n % 3, 1, -1] * s
        + WEIGHTS[1][n % 4, n % 5]
        + SMALL[n] / 8
        + (2 * WEIGHTS)[0, 0, n % 2]
    ),
]


@pytest.mark.parametrize("index", range(len(EXPRESSIONS)))
def test_each_operation_is_pytorchs(index):
    def score_mod(score, b, h, i, j):
        return EXPRESSIONS[index](score, i - j)

    check(*small_inputs(), score_mod=score_mod, strict=False)


def test_ways_to_index():
    def ours(score, b, h, i, j):
        return score + WEIGHTS[b][h][j] + WEIGHTS[..., i - 9][2, h] + WEIGHTS[:, 1:, j][b, h]

    def plain(score, b, h, i, j):
        j, wrapped = j.clamp(max=4), (i - 9).clamp(min=-5)
        return (
            score + WEIGHTS[b, h, j] + WEIGHTS[2, h, wrapped] + WEIGHTS[b, (h + 1).clamp(max=3), j]
        )

    check(*small_inputs(), attend=through_flex(ours), score_mod=plain, strict=False)


def test_gathers_never_leave_their_tensor(device):
    table = torch.tensor([math.nan, 1.0, -2.0, math.nan], device=device)[1:3]

    def ours(score, b, h, i, j):
        return score + table[(j - i) * 2**33]

    def plain(score, b, h, i, j):
        return score + table[(j > i).long()]

    check(*inputs(device), attend=through_flex(ours), score_mod=plain, strict=False)


def test_new_values_are_seen_and_make_the_same_graph(device):
    settings = types.SimpleNamespace()

    def score_mod(score, b, h, i, j):
        return settings.factor * score + settings.table[j] * (i - j < settings.reach)

    graphs = set()
    for settings.factor, settings.reach, size in ((0.5, 30, 330), (1.25, -7, 999)):
        settings.table = torch.randn(size).to(device)
        check(*inputs(device), score_mod=score_mod, strict=False)
        graphs.add(with_functions(Masks(), score_mod, None, settings.table).functions)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_results_are_pytorchs():
    q, k, v = torch.randn(2, 4, 150, 16), *torch.randn(2, 1, 2, 170, 16)
    blocks = pytorch.create_block_mask(lambda b, h, i, j: j < i, 2, None, 150, 170, "cpu")
    keywords = {"scale": 0.3, "enable_gqa": True, "return_aux": pytorch.AuxRequest(lse=True)}
    for given in ((q[:1], k, v), (q, k, v, lambda s, b, h, i, j: s + h * j / 99, blocks)):
        out, aux = flex_attention(*given, **keywords)
        expected, expected_aux = pytorch.flex_attention(*given, **keywords)
        torch.testing.assert_close((out, aux.lse), (expected, expected_aux.lse))


def test_compiles_as_one_graph():
    mask_mod = mask_mods("cpu")["prefix LM"]
    blocks = pytorch.create_block_mask(mask_mod, 2, None, 11, 14, "cpu")

    def attend(q, k, v, score_mod):
        return through_flex(score_mod, blocks)(q, k, v)[0]

    q, k, v = small_inputs()
    options = {"score_mod": t5_bias, "table": torch.randn(32, 4, dtype=torch.float64)}
    run = functools.partial(checks.differentiate, q=q, k=k, v=v, grad_out=q, **options)
    expected = run(lambda *qkv, **given: reference.attention(*qkv, mask_mod=mask_mod, **given)[0])
    torch.testing.assert_close(
        run(torch.compile(attend, fullgraph=True, backend="aot_eager")), expected
    )


def test_compiled_functions_see_numbers_that_change():
    x = torch.randn(1, 4, 11, 8)
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    settings = types.SimpleNamespace()

    def score_mod(score, b, h, i, j):
        score += (h == settings.head) * j + (settings.reach < i - j)
        return settings.factor * (1 - score) + j // settings.reach

    for settings.head, settings.reach, settings.factor in ((2, 5, 0.5), (3, 7, 1.5), (2, 4, 0.7)):
        torch.testing.assert_close(compiled(x, x, x, score_mod), flex_attention(x, x, x, score_mod))


def test_what_the_compiler_cannot_follow_runs_uncompiled():
    x, compiled = torch.randn(1, 4, 11, 8), torch.compile(flex_attention, backend="aot_eager")
    for head in (2, 3, 2):

        def score_mod(score, b, h, i, j, head=head):
            return abs(score) + torch.tensor(2, device=score.device) * (h == head) * j

        torch.testing.assert_close(compiled(x, x, x, score_mod), flex_attention(x, x, x, score_mod))


REFUSED = {
    "'cumsum'": lambda s, b, h, i, j: torch.cumsum(s, 0),
    "'lgamma'": lambda s, b, h, i, j: s.lgamma(),
    "'add_'": lambda s, b, h, i, j: s.add_(1),
    "'item'": lambda s, b, h, i, j: s + i.item(),
    "control flow": lambda s, b, h, i, j: s if i > j else -s,
    "Python numbers": lambda s, b, h, i, j: s + math.sqrt(i),
    "indices of lists": lambda s, b, h, i, j: s + [1, 2, 3, 4][h],
    "'sum' on a row": lambda s, b, h, i, j: s + WEIGHTS[b, h].sum(),
    "on a row": lambda s, b, h, i, j: s + (WEIGHTS[b] - WEIGHTS[b])[0, 0],
    r"whole tensor of shape \[3, 4, 5\]": lambda s, b, h, i, j: s + WEIGHTS,
    "NoneType": lambda s, b, h, i, j: None,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_traced_is_named(message):
    with pytest.raises(NotImplementedError, match=message):
        tilewise.attention(*small_inputs(), score_mod=REFUSED[message])


def test_mistakes_are_named():
    x = torch.zeros(1, 4, 8, 8)
    blocks = pytorch.create_block_mask(pytorch.noop_mask, None, None, 9, 9, "cpu")
    with pytest.raises(ValueError, match=r"for lengths \(9, 9\), but they are \(8, 8\)"):
        flex_attention(x, x, x, block_mask=blocks)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(x, x[:, :2], x[:, :2])
    with pytest.raises(NotImplementedError, match="max_scores"):
        flex_attention(x, x, x, return_aux=pytorch.AuxRequest(max_scores=True))
    with pytest.raises(TypeError, match="indexed with integers"):
        flex_attention(x, x, x, lambda s, b, h, i, j: SMALL[s])


def test_the_masks_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "masks.py"))
    assert capsys.readouterr().out.count("blocks are skipped") == 3
