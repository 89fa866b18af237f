"""bert_padding and the rotary embeddings."""

import pytest
import torch
from torch.testing import assert_close

from tilewise.flash_attn import bert_padding
from tilewise.flash_attn.layers import rotary
from tilewise.flash_attn.ops.triton.rotary import apply_rotary


def test_unpad_and_pad(device):
    x = torch.randn(2, 4, 3, device=device, requires_grad=True)
    used, unused = torch.tensor(
        [[[0, 1, 1, 0], [1, 0, 0, 0]], [[0, 0, 0, 1], [0] * 4]], device=device
    )
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(x, used, unused)
    assert (indices.tolist(), offsets.tolist()) == ([1, 2, 3, 4], [0, 3, 4])
    assert (longest, lengths.tolist()) == (3, [2, 1])
    assert (indices.dtype, offsets.dtype, lengths.dtype) == (torch.int64, torch.int32, torch.int32)
    padded, kept = bert_padding.pad_input(tokens, indices, 2, 4), (used + unused)[..., None]
    assert_close(padded, x * kept)
    assert_close(torch.autograd.grad(padded, x, x)[0], x * kept)


def test_unpad_concatenated_sequences():
    x, lengths = torch.randn(2, 5, 3), torch.tensor([[1, 2, 0, 0, 0], [5, 0, 0, 0, 0]])
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == (
        [0, 1, 2, 5, 6, 7, 8, 9],
        [0, 1, 3, 8],
        5,
    )
    assert_close(tokens, x.flatten(0, 1)[indices])


def test_gather_with_residual():
    x = torch.randn(3, 2, requires_grad=True)
    gathered, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (gathered.sum() + residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 1, 2]


ANGLES = torch.arange(20.0)[:, None] * 10000 ** (-torch.arange(0, 8, 2) / 8)
COS, SIN = ANGLES.cos(), ANGLES.sin()


def rotated(x, positions, interleaved=False, gain=1):
    """The first 8 dimensions of [..., tokens, heads, dim], as 4 complex numbers."""
    order = torch.arange(8) if interleaved else torch.arange(8).view(2, 4).T.flatten()
    numbers = torch.view_as_complex(x[..., order].unflatten(-1, (4, 2)).contiguous())
    turns = (gain * torch.exp(1j * ANGLES))[positions].unsqueeze(-2)
    return x.index_copy(-1, order, torch.view_as_real(numbers * turns).flatten(-2))


def assert_same_function(actual, expected, shape):
    x, gradient = torch.randn(shape, requires_grad=True), torch.randn(shape)
    results = [function(x.clone()) for function in (actual, expected)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result, x, gradient) for result in results))
    with torch.no_grad():
        assert_close(actual(x.clone()), results[1])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [3, torch.tensor([5, 0])], ids=["int", "tensor"])
def test_apply_rotary_emb(interleaved, inplace, offsets):
    def actual(x, *packing):
        out = rotary.apply_rotary_emb(x, COS, SIN, interleaved, inplace, offsets, *packing)
        assert (out is x) == inplace
        return out

    positions = torch.arange(6) + torch.as_tensor(offsets).expand(2)[:, None]
    assert_same_function(actual, lambda x: rotated(x, positions, interleaved), (2, 6, 3, 12))
    packed = torch.cat((positions[0, :4], positions[1], torch.zeros(2, dtype=torch.int64)))
    assert_same_function(
        lambda x: actual(x, torch.tensor([0, 4, 10]), 6),
        lambda x: rotated(x, packed, interleaved),
        (12, 3, 12),
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_formula_and_the_conjugate(interleaved):
    x = torch.randn(2, 20, 3, 12)
    out = rotary.apply_rotary_emb_torch(x, COS, SIN, interleaved)
    assert_close(out, rotated(x, torch.arange(20), interleaved))
    assert_close(apply_rotary(out, COS, SIN, interleaved=interleaved, conjugate=True), x)


def test_a_leaf_can_be_rotated_in_place():
    x = torch.randn(2, 20, 3, 8, requires_grad=True)
    before = x.detach().clone()
    out = rotary.apply_rotary_emb(x, COS, SIN, inplace=True)
    assert_close(x, rotated(before, torch.arange(20)))
    assert_close(torch.autograd.grad(out, x, out)[0], before)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_rotates_q_and_k_but_not_v(scale_base):
    module = rotary.RotaryEmbedding(8, scale_base=scale_base).bfloat16()
    gain = 1
    if scale_base:
        gain = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** ((torch.arange(20)[:, None] - 10) / 16)

    def expected(q, k, v):
        positions = torch.arange(14, 20)
        return rotated(q, positions, gain=gain), rotated(k, positions, gain=1 / gain), v

    def apart(x):
        q, kv = module(x[:, :, 0], x[:, :, 1:], seqlen_offset=14)
        return torch.cat((q[:, :, None], kv), 2)

    for actual in (apart, lambda x: module(x, seqlen_offset=14)):
        assert_same_function(
            actual, lambda x: torch.stack(expected(*x.unbind(2)), 2), (2, 6, 3, 2, 12)
        )
    assert_same_function(
        lambda x: module(x, seqlen_offset=14, num_heads_q=4),
        lambda x: torch.cat(expected(*x.split([4, 1, 1], 2)), 2),
        (2, 6, 6, 12),
    )


def test_tables_that_are_too_short_are_refused():
    with pytest.raises(ValueError, match="positions 15 to 20"):
        apply_rotary(torch.zeros(1, 6, 1, 8), COS, SIN, 15)
    out = apply_rotary(torch.zeros(2, 6, 1, 8), COS, SIN, torch.tensor([15, -1]))
    assert out[..., 0, 0].isnan().nonzero().tolist() == [[0, 5], [1, 0]]


def test_changing_the_offsets_before_a_rotation_s_backward_is_noticed():
    x, offsets = torch.randn(2, 5, 1, 8, requires_grad=True), torch.tensor([0, 3])
    out = rotary.apply_rotary_emb(x, *torch.randn(2, 20, 4), seqlen_offsets=offsets)
    offsets += 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
