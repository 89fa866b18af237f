"""Outputs and gradients against float64.

A GPU kernel is compiled for each type, pair of head sizes and set of score features, so each test
keeps those fixed and varies the rest.
"""

import itertools

import pytest
import torch

import checks
from cases import LAYOUTS, STRIDES, Case, random_case
from checks import HALVES, check_cases, every_dtype, on_devices

CAUSAL = {"causal": True}
FEATURES = ("softcap", "alibi", "dropout", "sinks")
FEATURE_SETS = [set_ for count in range(5) for set_ in itertools.combinations(FEATURES, count)]


def random_cases(device, count, first_seed, **fixed):
    count, longest = (count, 150) if device == "cpu" else (2 * count, 700)
    fixed["any_scale"] = device == "cpu" or {"sinks", "alibi"} <= fixed.keys()  # A kernel more.
    return [random_case(first_seed + i, longest, **fixed) for i in range(count)]


def test_the_allocator_can_be_poisoned(device):
    """Results and workspace start as NaN, or no test would notice an element left unwritten."""
    qkv, seen = checks.random_qkv(device), []

    def record(x):
        seen.append((x, x.view(torch.float32).clone() if x.dtype == torch.int32 else x.clone()))
        return x

    with checks.poisoned_allocator(), checks.wrapped_allocators(record):
        results = checks.differentiate(checks.native, *qkv, qkv[0])
    assert {x.data_ptr() for x in results.values()} <= {x.data_ptr() for x, _ in seen}
    assert all(fresh.isnan().all() for _, fresh in seen)
    assert device == "cpu" or any(x.dtype == torch.int32 for x, _ in seen)


@every_dtype
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_dense(device, dtype, dim):
    lengths = [(1, 1), (1, 300), (128, 128), (113, 203), (257, 129)]
    if device == "cuda":
        lengths += [(64, 64), (256, 256), (384, 1024), (1000, 1000), (1025, 511)]
    cases = [
        Case(queries, keys, heads=2 * group, group=group, dim=dim, options={"causal": causal})
        for (queries, keys), causal, group in itertools.product(lengths, (False, True), (1, 2))
    ]
    check_cases(cases, device, dtype)


@on_devices([torch.float32], [torch.bfloat16])
@pytest.mark.parametrize("dim", [64, 128])
def test_masks(device, dtype, dim):
    masks = [{"window": window} for window in [(0, 0), (3, 0), (64, 64), (None, 5), (127, None)]]
    masks += [{"chunk": 64}, {"chunk": 100} | CAUSAL, {"chunk": 128, "window": (70, 9)}]
    masks += [{"query_offset": 130} | CAUSAL, {"key_offset": 130} | CAUSAL, {"scale": 0.0} | CAUSAL]
    shapes = [(260, 260, "bottom_right"), (300, 90, "bottom_right"), (90, 300, "top_left")]
    cases = [
        Case(queries, keys, batch=1, dim=dim, options=mask | {"align": align})
        for mask, (queries, keys, align) in itertools.product(masks, shapes)
    ]
    check_cases(cases, device, dtype)


@on_devices([torch.bfloat16, torch.float32], [torch.bfloat16, torch.float32])
def test_layouts_and_strides(device, dtype):
    cases = [
        Case(
            140,
            170,
            3,
            query_layout=queries,
            key_layout=keys,
            strides=strides,
            options=CAUSAL,
            seed=seed,
        )
        for seed, ((queries, keys), strides) in enumerate(
            zip(itertools.product(LAYOUTS, repeat=2), itertools.cycle(STRIDES))
        )
    ]
    check_cases(cases, device, dtype)


@pytest.mark.parametrize("features", FEATURE_SETS, ids=lambda names: "-".join(names) or "none")
def test_random_options(device, features):
    index = FEATURE_SETS.index(features)
    fixed = dict.fromkeys(features, True) | {"dim": (64, 128)[index % 2]}
    dtypes = [HALVES[index % 3 == 2]] + ([torch.float32, torch.float64] if device == "cpu" else [])
    for round_, dtype in enumerate(dtypes):
        check_cases(random_cases(device, 10, 1000 * index + 100 * round_, **fixed), device, dtype)


@pytest.mark.parametrize(("dim", "value_dim"), [(80, 80), (192, 128), (256, 256), (512, 512)])
def test_every_feature_at_once(device, dim, value_dim):
    fixed = dict.fromkeys(FEATURES, True) | {"dim": dim, "value_dim": value_dim}
    check_cases(random_cases(device, 5, dim, **fixed), device, torch.bfloat16)


SIZES = [1, 8, 24, 40, 59, 72, 96, 111, 144, 160, 192, 224, 320, 500, 512]


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [*zip(SIZES, SIZES, strict=True), (192, 128), (64, 512), (256, 32), (33, 130)],
)
def test_head_sizes(device, dim, value_dim):
    sizes = {"dim": dim, "value_dim": value_dim}
    cases = [Case(200, 300, **sizes), *random_cases(device, 4, 7 * dim + value_dim, **sizes)]
    check_cases(cases, device, torch.bfloat16)


def test_every_head_size_on_the_cpu():
    cases = [Case(9, 21, batch=1, dim=dim, value_dim=513 - dim) for dim in range(1, 513)]
    check_cases(cases, "cpu", torch.float64)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_for_each_multiprocessor(dim, causal):
    common = {"dim": dim, "options": {"causal": causal}}
    packed = {"query_layout": "packed", "key_layout": "packed"}
    cases = [
        Case(130, 130, batch=40, heads=16, group=2, **common),
        Case(1100, 1100, batch=2, heads=16, group=4, **common),
        Case(6000, 6000, batch=1, heads=1, **common),
        Case(1024, 1024, batch=1, heads=32, group=32, **common),
        Case(40, 40000, batch=1, heads=8, group=8, **common),
        Case(40000, 77, batch=1, heads=2, **common),
        Case(500, 500, batch=40, heads=8, group=2, **packed, **common),
        Case(
            3000, 3000, batch=1, heads=4, dim=dim, options={"causal": causal, "window": (500, 90)}
        ),
    ]
    check_cases(cases, "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_edge_within_a_block(dim):
    """Each length ends, and each window begins, at another column of a block.

    One key too few can hide within the usual bound. With equal scores, the results count the keys.
    """
    lengths = torch.arange(1, 274, device="cuda")
    ones = torch.ones(len(lengths), len(lengths), 1, dim, device="cuda", dtype=torch.bfloat16)
    tensors = 0 * ones[:, :70], ones, ones, ones[:, :70]
    keys, queries, ends = lengths - 1, lengths[:70, None] - 1, lengths[:, None, None]
    ahead = keys - (queries + ends - 70)
    for left, right in ((999, 999), (999, 0), (40, 7)):
        seen = ((keys < ends) & (-left <= ahead) & (ahead <= right)).double()
        counts = seen.sum(-1, keepdim=True)
        window = [None if side == 999 else side for side in (left, right)]
        ours = checks.differentiate(checks.native, *tensors, seqused_k=lengths, window=window)
        torch.testing.assert_close(ours["lse"].double(), counts.log().mT, rtol=0, atol=1e-4)
        weights = seen / counts.clamp(min=1)
        for name, sums in (("out", weights.sum(2)), ("dv", weights.sum(1))):
            exact = sums[..., None, None].expand_as(ours[name])
            torch.testing.assert_close(ours[name].double(), exact, rtol=2**-7, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [40, 128, 256])
def test_few_tiles_with_many_keys(dim):
    """The forward cuts such tiles into parts, and the backward sums dQ in several chains."""
    layouts = [("dense", "dense"), ("packed", "packed"), ("lengths", "lengths")]
    masks = [{}, CAUSAL, {"window": (2500, 0)}, {"key_offset": 1500} | CAUSAL]
    cases = [
        Case(
            150,
            5000,
            2,
            4,
            1 + seed % 2,
            dim,
            0,
            *layout,
            sinks=seed % 3 == 0,
            options=mask,
            seed=seed,
        )
        for seed, (layout, mask) in enumerate(itertools.product(layouts, masks))
    ]
    last_wave = Case(2304, 5000, batch=1, heads=12 if dim == 40 else 8, dim=dim)
    check_cases([*cases, last_wave], "cuda", torch.bfloat16)


def test_empty_inputs(device):
    cases = [Case(0, 9), Case(9, 0), Case(0, 0), Case(9, 9, batch=0), Case(9, 0, sinks=True)]
    cases += [
        Case(0, 0, query_layout="packed", key_layout="packed", seed=seed) for seed in range(4)
    ]
    check_cases(cases, device, torch.bfloat16)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_twenty_runs_give_the_same_bits(device, dim):
    tokens = 2048 if device == "cuda" else 160
    packed = {"query_layout": "packed", "key_layout": "packed", "batch": 5, "options": CAUSAL}
    for queries, layout in ((tokens, {"batch": 1}), (tokens, packed), (100, {"batch": 1})):
        case = Case(queries, tokens, heads=8, group=4, dim=dim, sinks=dim == 64, **layout)
        tensors, options = case.build(device, torch.bfloat16)
        first = checks.differentiate(checks.native, *tensors, **options)
        for _ in range(19):
            checks.assert_same_bits(checks.differentiate(checks.native, *tensors, **options), first)


def test_gradients_match_finite_differences():
    case = Case(5, 7, batch=1, group=2, dim=4, value_dim=3, alibi=True, sinks=True)
    (*qkv, _, _), options = case.build("cpu", torch.float64)
    options |= {"causal": True, "softcap": 2.0, "dropout_p": 0.3, "dropout_seed": 1}
    leaves = [x.double().requires_grad_() for x in (*qkv, options.pop("sinks"))]
    assert torch.autograd.gradcheck(
        lambda q, k, v, sinks: checks.native(q, k, v, sinks=sinks, **options), leaves
    )
