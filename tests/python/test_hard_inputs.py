"""Inputs that have broken attention libraries."""

import math
import mmap

import pytest
import torch

import checks
import families
import reference
import tilewise
from cases import Case, restride
from checks import assert_same_bits, check, every_dtype, on_devices, randn, random_qkv
from tilewise import flash_attn, flash_attn_interface
from tilewise.torch import scaled_dot_product_attention

BF16 = torch.bfloat16


@every_dtype
@pytest.mark.parametrize("dim", [64, 128])
def test_a_late_score_200_above_the_rest(device, dtype, dim):
    for late in (300, 511, 699):
        q, k, v = random_qkv(device, dtype, (1, 700, 2, dim))
        q[..., 0], k[..., 0] = 0, 0
        q[:, ::3, :, 0], k[:, late, :, 0] = 40, 5 * math.sqrt(dim)
        for causal in (False, True):
            check(q, k, v, causal=causal, label=f"key {late}, causal={causal}")


@on_devices([BF16], checks.HALVES)
@pytest.mark.parametrize("score", [10, 14, 16, 17])
def test_one_key_that_outweighs_all_others(device, dtype, score):
    for key in (0, 511):
        q, k, v = random_qkv(device, dtype, (1, 512, 2, 64))
        q[..., 0], k[..., 0] = 8, 0
        k[:, key], q[..., 1:] = 0, q[..., 1:] / 4
        k[:, key, :, 0] = score
        out, plain, exact = (
            tilewise.attention(q, k, v),
            plain_output(q, k, v),
            plain_output(q.double(), k.double(), v.double()),
        )
        assert (out - exact).abs().max() <= 2 * (plain - exact).abs().max()


def plain_output(q, k, v):
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@on_devices([BF16, torch.float32], [*checks.HALVES, torch.float32])
@pytest.mark.parametrize("slope", [-0.5, 0.02, 0.5])
def test_scores_that_keep_rising_or_falling(device, dtype, slope):
    q, k, v = random_qkv(device, dtype, (1, 600, 2, 64))
    q[..., 0], k[..., 0] = 8, slope * torch.arange(600, device=device)[:, None]
    check(q, k, v, causal=True)


@on_devices([BF16, torch.float32], [BF16, torch.float32])
@pytest.mark.parametrize("keys", [1, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_scores_average_v(device, dtype, keys, sign):
    q = torch.full((1, 1, 1, 64), 133120.0, device=device, dtype=dtype)
    k, v = (sign * q).expand(1, keys, 1, 64), q.expand(1, keys, 1, 64)
    results = checks.differentiate(checks.native, q, k, v, torch.ones_like(q))
    torch.testing.assert_close(results["out"], q)
    torch.testing.assert_close(results["dv"], torch.full_like(v, 1 / keys))
    assert results["dq"].isfinite().all() and results["dk"].isfinite().all()


@on_devices([BF16, torch.float32, torch.float64], [BF16, torch.float32])
@pytest.mark.parametrize("queries", [1, 200])
def test_values_near_the_largest_are_averaged_and_merged(device, dtype, queries):
    q, k, v = random_qkv(device, dtype, (1, 600, 2, 64))
    unit = 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 1)
    q, v = q[:, :queries], 1 + 0.9 * torch.rand_like(v)
    expected = unit * tilewise.attention(q, k, v)
    out, lse = checks.native(q, k, unit * v)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(tilewise.merge([out] * 3, [lse] * 3)[0], expected)


def average_of_equal_values(value, dtype, queries, keys, **options):
    """Over scores that rise from both ends to a plateau, which a lazy reference does not follow."""
    q, k = (torch.zeros(1, n, 1, 64, device="cuda", dtype=dtype) for n in (queries, keys))
    places = torch.arange(keys, device="cuda")
    from_ends = torch.minimum(places, places.flip(0))
    q[..., 0] = 8
    for plateau in (0, 1.9, 5.4, 9, 12):
        k[0, :, 0, 0] = ((from_ends - 128) / 32).clamp(0, plateau)
        v = torch.full_like(k, value)
        yield tilewise.attention(q, k, v, **options).double() / v[0, 0, 0, 0].item()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "error"), [(BF16, 2**-7), (torch.float32, 2e-4)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 2**18), (200, 2**18), (200, 300)])
@pytest.mark.parametrize("value", [1e-30, 3.3e38])
def test_the_range_of_values_on_a_gpu(dtype, error, queries, keys, value):
    for ratio in average_of_equal_values(value, dtype, queries, keys):
        assert (ratio - 1).abs().max() <= error


@pytest.mark.gpu
def test_the_range_of_quantised_values_on_a_gpu():
    if not families.runs_hopper_kernels():
        pytest.skip("needs Hopper's kernels")
    for ratio in average_of_equal_values(1e32, BF16, 200, 2**18, precision="8bit"):
        assert (ratio - 1).abs().max() <= 2**-4


@pytest.mark.parametrize("sign", [1, -1])
def test_dot_products_beyond_float32_average_v(sign):
    q, v = torch.full((1, 20, 2, 64), 1e30, dtype=BF16), randn(1, 20, 2, 64)
    mean = v.double().mean(1, keepdim=True).to(BF16)
    torch.testing.assert_close(tilewise.attention(q, sign * q, v), mean.expand_as(q))


@on_devices([BF16, torch.float32], [BF16, torch.float32])
def test_a_row_of_the_lowest_bias_has_the_gradients_of_a_mean(device, dtype):
    q, k, v = random_qkv(device, dtype, (1, 3, 1, 4))
    bias = q.new_zeros(3, 3)
    bias[0] = torch.finfo(dtype).min
    results = check(q, k, v, bias=bias, strict=False)
    torch.testing.assert_close(results["out"][:, 0], v.double().mean(1).to(dtype))


def test_no_key_heads_is_an_error(device):
    q, k = randn(2, 4, 8, 16, device=device), randn(2, 0, 8, 16, device=device)
    with pytest.raises(ValueError, match="heads"):
        scaled_dot_product_attention(q, k, k, enable_gqa=True)


@pytest.mark.parametrize("mirror", [flash_attn, flash_attn_interface])
def test_a_max_seqlen_that_is_too_small_changes_nothing(device, mirror):
    offsets = torch.tensor([0, 300], dtype=torch.int32, device=device)

    def attend(*qkv):
        return mirror.flash_attn_varlen_func(*qkv, offsets, offsets, 64, 64)

    qkv = random_qkv(device, shape=(300, 2, 64))
    check(*qkv, attend=attend, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def test_very_negative_scores_are_not_masked(device):
    q = torch.ones(1, 3, 1, 128, device=device, dtype=BF16)
    k, v = -512 * q.new_ones(1, 64, 1, 128), randn(1, 64, 1, 128, device=device)
    mean = v.double().mean(1, keepdim=True).to(BF16)
    torch.testing.assert_close(tilewise.attention(q, k, v), mean.expand_as(q))


@on_devices([BF16, torch.float32, torch.float64], [BF16, torch.float32])
def test_the_smallest_and_largest_softcaps(device, dtype):
    for softcap in (1e-300, 1e300) if dtype == torch.float64 else (1e-30, 1e30):
        check(*random_qkv(device, dtype), softcap=softcap)


def test_nan_in_a_visible_key_reaches_the_output(device):
    q, k, v = random_qkv(device, shape=(1, 200, 2, 64))
    k[0, 150, 0, 5] = math.nan
    spoiled = tilewise.attention(q, k, v, causal=True).isnan()
    expected = torch.zeros_like(spoiled)
    expected[0, 150:, 0] = True
    assert_same_bits(spoiled, expected)


def test_a_few_long_sequences_among_many_short_ones(device):
    lengths = torch.tensor([3] * 20 + [129, 1, 257, 300] + [2] * 20 + [129], device=device)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    for dim in (64, 128):
        qkv = random_qkv(device, shape=(int(offsets[-1]), 2, dim))
        check(*qkv, cu_seqlens_q=offsets, cu_seqlens_k=offsets, strict=False)


def test_a_row_with_no_key(device):
    q, (_, k, v) = randn(1, 10, 2, 64, device=device), random_qkv(device, shape=(1, 6, 2, 64))
    results = check(q, k, v, causal=True)
    assert not results["out"][:, :4].any() and not results["dq"][:, :4].any()
    assert (results["lse"][..., :4] == -math.inf).all()


def test_a_packed_sequence_with_no_key_and_a_padded_tail(device):
    offsets_q, offsets_k = torch.tensor([[0, 2, 160], [0, 0, 160]], device=device)
    qkv = random_qkv(device, shape=(200, 2, 64))
    results = check(*qkv, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k)
    assert (results["lse"][:, :2] == -math.inf).all() and not results["out"][:2].any()
    assert not any(results[name][160:].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize(("keys", "spread"), [(131072, 0), (4096, 2)])
def test_a_long_float8_cache_of_ones_gives_one(device, keys, spread):
    k = (spread * randn(1, keys, 1, 128)).to(torch.float8_e4m3fn).to(device)
    v = torch.ones(k.shape, dtype=BF16).to(k.dtype).to(device)
    q = randn(1, 1, 8, 128, device=device)
    out = tilewise.attention(q, k, v, seqused_k=torch.tensor([keys], device=device))
    torch.testing.assert_close(out, torch.ones_like(q), rtol=0, atol=2**-8)


def test_nan_in_unused_slots_changes_no_bit(device):
    q, k, v = random_qkv(device, shape=(2, 128, 2, 64))
    lengths = torch.tensor([32, 48], device=device)
    unused = (torch.arange(128, device=device) >= lengths[:, None])[..., None, None]

    def with_tail(value):
        tensors = q, k.masked_fill(unused, value), v.masked_fill(unused, value), q
        return checks.differentiate(checks.native, *tensors, seqused_k=lengths)

    assert_same_bits(with_tail(math.nan), with_tail(0))


def test_nan_in_one_packed_sequence_stays_there(device):
    q, k, v = random_qkv(device, shape=(200, 2, 64))
    offsets = torch.tensor([0, 70, 90, 200], device=device)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    clean = checks.differentiate(checks.native, q, k, v, q, **options)
    for x in (q, k, v):
        x[70:90] = math.nan
    spoiled = checks.differentiate(checks.native, q, k, v, q, **options)
    for name in ("out", "dq", "dk", "dv"):
        for rows in (slice(70), slice(90, 200)):
            assert_same_bits(spoiled[name][rows], clean[name][rows])


def test_a_window_of_three_sees_four_keys(device):
    q = torch.zeros(1, 64, 1, 64, device=device, dtype=BF16)
    weights = tilewise.attention(
        q, q, torch.eye(64).to(q)[None, :, None], causal=True, window=(3, None)
    )
    assert weights[0, 10, 0].nonzero().flatten().tolist() == [7, 8, 9, 10]


def test_a_batch_beyond_a_launch_grid(device):
    dim = 64 if device == "cuda" else 4
    check(*random_qkv(device, torch.float16, (65537, 2, 1, dim)))


@pytest.mark.gpu
def test_addresses_beyond_32_bits():
    room = torch.empty(2**31 + 2**20, device="cuda", dtype=BF16)
    views = [room.as_strided((2, 130, 2, 64), (2**31, 384, 64, 1), 128 * i) for i in range(3)]
    check(
        *(view.copy_(x) for view, x in zip(views, random_qkv(shape=(2, 130, 2, 64)), strict=True))
    )


def test_a_mask_whose_rows_lie_beyond_32_bits():
    """The rows are far apart in memory that is never touched, and so takes no room."""
    queries, keys, stride = 40, 300, 2**27
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    room = torch.frombuffer(mmap.mmap(-1, queries * stride, flags), dtype=torch.bool)
    mask = room.as_strided((queries, keys), (stride, 1)).copy_(torch.rand(queries, keys) < 0.5)
    q, k, v = random_qkv(shape=(1, keys, 2, 64))
    check(q[:, :queries], k, v, mask=mask)


@on_devices([BF16, torch.float32], [*checks.HALVES, torch.float32])
def test_one_shape_in_other_layouts_gives_the_same_bits(device, dtype):
    tensors = list(randn(4, 2, 130, 4, 128, device=device, dtype=dtype))
    expected = checks.differentiate(checks.native, *tensors)
    for strides in ("heads first", "sliced", "misaligned", "strided dim"):
        for moved in range(4):
            given = [restride(x, strides) if i == moved else x for i, x in enumerate(tensors)]
            assert_same_bits(checks.differentiate(checks.native, *given), expected)


def test_broadcast_inputs_and_gradient(device):
    q, k, v = random_qkv(device)
    check(q, k[:1].expand_as(k), v[:, :, :1].expand_as(v), q.new_ones(()).expand_as(q))


def test_strided_offsets_and_lengths(device):
    tensors, options = Case(
        90, 90, 4, query_layout="packed", key_layout="packed with lengths"
    ).build(device, BF16)
    check(*tensors, **{name: x.repeat_interleave(3)[::3] for name, x in options.items()})


@pytest.mark.parametrize(("dim", "length"), [(64, 2048), (256, 900)])
@pytest.mark.parametrize("mask", [{"causal": True}, {}, {"window": (300, 0)}], ids=str)
def test_a_sequence_does_not_depend_on_its_batch_mates(device, dim, length, mask):
    length = length if device == "cuda" else length // 5
    offsets = torch.tensor([0, *range(length, length + 32 * 9, 9)], device=device)
    qkv = random_qkv(device, shape=(int(offsets[-1]), 2, dim))

    def first_sequence(count):
        given = offsets[: count + 1]
        rows = (x[: given[-1]] for x in qkv)
        return tilewise.attention(*rows, cu_seqlens_q=given, cu_seqlens_k=given, **mask)[:length]

    assert_same_bits(first_sequence(32), first_sequence(1))


def test_tied_maxima_leave_no_bias(device):
    """Each head is one trial. The mean error must be small beside a single trial's."""
    heads, keys = 1000, 1024 if device == "cuda" else 64
    q, k, v = random_qkv(device, shape=(1, keys, heads, 64))
    q, v = q[:, :1], -v.abs()
    k[:, 10] = k[:, -10] = 0.75 * q[:, 0]
    grad_out = torch.ones_like(q)
    ours = checks.differentiate(checks.native, q, k, v, grad_out)
    exact = checks.differentiate(reference.attention, q.double(), k.double(), v.double(), grad_out)
    for name, direction in (("out", 1), ("dq", q)):
        errors = ((ours[name] - exact[name]) * direction).sum(-1)
        assert errors.mean().abs() < 0.25 * errors.std(), name


BAD_SEQUENCES = {
    "falling": ({"cu_seqlens": [0, 60, 40, 100]}, "never fall"),
    "past the end": ({"cu_seqlens": [0, 40, 60, 101]}, "101"),
    "far past the end": ({"cu_seqlens": [0, 40, 60, 2**40]}, str(2**40)),
    "negative": ({"cu_seqlens": [-7, 40, 60, 100]}, "-7"),
    "too long": ({"seqused": [40, 21, 40]}, "21"),
    "negative length": ({"seqused": [40, -1, 40]}, "-1"),
}


def call_with_bad_sequences(device, side, given):
    good = {"cu_seqlens_q": [0, 40, 60, 100], "cu_seqlens_k": [0, 40, 60, 100]}
    options = good | {f"{name}_{side}": values for name, values in given.items()}
    options = {name: torch.tensor(values, device=device) for name, values in options.items()}
    with checks.poisoned_allocator():
        return tilewise.attention(*random_qkv(device, shape=(100, 2, 64)), **options)


@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize(("given", "message"), BAD_SEQUENCES.values(), ids=BAD_SEQUENCES)
def test_bad_sequences_on_the_cpu_raise_at_once(side, given, message):
    with pytest.raises(ValueError, match=message):
        call_with_bad_sequences("cpu", side, given)


@pytest.mark.gpu
def test_bad_sequences_on_a_gpu_give_zeros_and_then_raise():
    qkv = random_qkv("cuda")
    reports = {"q": tilewise.check_device_errors, "k": lambda: tilewise.attention(*qkv)}
    for side, report in reports.items():
        for given, message in BAD_SEQUENCES.values():
            out = call_with_bad_sequences("cuda", side, given)
            torch.cuda.synchronize()
            with pytest.raises(ValueError, match=message):
                report()
            assert not out.any(), given
            tilewise.check_device_errors()  # A fault is reported once.
    check(*qkv)


@pytest.mark.gpu
def test_bad_sequences_in_a_gpu_backward_give_zeros_and_then_raise():
    q, k, v = random_qkv("cuda", shape=(100, 2, 64))
    good, bad = torch.tensor([[0, 40, 100], [0, 40, 10**6]], device="cuda")
    out, lse = checks.native(q, k, v, cu_seqlens_q=good, cu_seqlens_k=good)
    with checks.poisoned_allocator():
        gradients = tilewise.attention_backward(
            q, q, k, v, out, lse, cu_seqlens_q=good, cu_seqlens_k=bad
        )
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="1000000"):
        tilewise.check_device_errors()
    assert not any(gradient.any() for gradient in gradients)
