"""tilewise.torch.scaled_dot_product_attention, against PyTorch's math back end."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import checks
from tilewise.torch import scaled_dot_product_attention


def pytorch(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **keywords)


def assert_same_as_pytorch(shapes, **keywords):
    qkv = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    grad_out = torch.randn_like(pytorch(*qkv, **keywords))
    with checks.poisoned_allocator():
        actual = checks.differentiate(scaled_dot_product_attention, *qkv, grad_out, **keywords)
    expected = checks.differentiate(pytorch, *qkv, grad_out, **keywords)
    torch.testing.assert_close(actual, expected, msg=lambda text: f"{shapes}, {keywords}: {text}")


def test_random_ranks_and_broadcasts():
    pick = random.Random(0)
    for _ in range(300):
        grouped = pick.random() < 0.4
        batch = [pick.randint(1, 3) for _ in range(pick.randint(0, 3))]
        queries, keys, dim, value_dim = (pick.randint(1, 12) for _ in range(4))
        shapes = []
        for rows in ([queries, dim], [keys, dim], [keys, value_dim]):
            heads = pick.choice([1, 2, 3, 6]) if grouped else pick.choice([1, 6, 6])
            leading = [pick.choice([1, size, size]) for size in batch]
            shape = [*leading, 6 if grouped and not shapes else heads, *rows]
            shapes.append(shape[pick.choice([0, pick.randint(0, len(batch) + 1 - grouped)]) :])
        scale = pick.choice([None, 0.3])
        assert_same_as_pytorch(
            shapes, is_causal=pick.random() < 0.5, scale=scale, enable_gqa=grouped
        )


@pytest.mark.parametrize(
    ("q", "kv"),
    [
        ((2, 3, 4, 8), (2, 3, 0, 8)),
        ((2, 3, 0, 8), (2, 3, 5, 8)),
        ((0, 3, 4, 8), (0, 3, 5, 8)),
        ((2, 0, 4, 8), (2, 0, 5, 8)),
        ((0, 4, 8), (0, 5, 8)),
    ],
)
def test_empty_inputs(q, kv):
    assert_same_as_pytorch([q, kv, kv])


def test_dropout_of_one_gives_zeros():
    assert_same_as_pytorch([(2, 3, 4, 8)] * 3, dropout_p=1.0)


@pytest.mark.parametrize("corner", ["causal_lower_right", "causal_upper_left"])
def test_causal_bias_objects(corner):
    from torch.nn.attention import bias

    q, k, v = torch.randn(2, 3, 5, 8), *torch.randn(2, 2, 3, 9, 8)
    mask = getattr(bias, corner)(5, 9)
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, mask), pytorch(q, k, v, mask))
    with pytest.raises(ValueError, match="is_causal"):
        scaled_dot_product_attention(q, k, v, mask, is_causal=True)


def test_causal_is_top_left_and_the_output_follows_the_query(device):
    def attend(*qkv):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        for query in (q, q.contiguous()):
            out = scaled_dot_product_attention(query, k, v, is_causal=True, enable_gqa=True)
            assert out.stride() == query.stride()
        return out.transpose(1, 2)

    _, k, v = checks.random_qkv(device, shape=(2, 150, 2, 64))
    q = checks.randn(2, 90, 4, 64, device=device)
    checks.check(q, k, v, attend=attend, causal=True, align="top_left")


def test_autocast():
    x = torch.randn(2, 3, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert scaled_dot_product_attention(x, x, x.bfloat16()).dtype == torch.bfloat16


def test_mistakes_are_named():
    x = torch.zeros(2, 6, 4, 8)
    with pytest.raises(ValueError, match=r"attn_mask must broadcast to \[6, 4, 4\]"):
        scaled_dot_product_attention(x[0], x[0], x[0], torch.ones(1, 1, 4, 4, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"enable_gqa=True.*\[2, 3, 4, 8\]"):
        scaled_dot_product_attention(x, x[:, :3], x[:, :3])
    with pytest.raises(ValueError, match="must divide"):
        scaled_dot_product_attention(x, x[:, :4], x, enable_gqa=True)
    with pytest.raises(ValueError, match="2 dimensions"):
        scaled_dot_product_attention(x, x[0, 0, 0], x)
