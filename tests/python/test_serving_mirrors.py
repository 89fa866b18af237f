"""KV caches through the mirrors of FlashAttention-2 and -3."""

import math
import runpy
from pathlib import Path

import pytest
import torch

import tilewise
from checks import assert_same_bits, randn
from serving import Call, Step
from tilewise import flash_attn_interface as fa3
from tilewise.flash_attn import flash_attn_interface as fa2

NAMES = {
    "new_k": "k",
    "new_v": "v",
    "seqused_k": "cache_seqlens",
    "cache_index": "cache_batch_idx",
    "left_padding": "cache_leftpad",
    "rotary_positions": "rotary_seqlens",
    "cu_seqlens_new": "cu_seqlens_k_new",
    "scale": "softmax_scale",
    "window": "window_size",
    "chunk": "attention_chunk",
    "key_splits": "num_splits",
}
COMMON = {
    "contiguous": Step((70, 300), options={"scale": 0.2, "key_splits": 3}),
    "everything": Step(
        (70, 300),
        3,
        True,
        page_size=16,
        shuffled=True,
        left_padding=True,
        rotary="halves",
        options={"causal": True},
    ),
    "rotary in a window": Step((70, 300), 3, True, rotary="halves", options={"window": (9, 1)}),
    "rotary with no mask": Step((70, 300), 3, True, rotary="interleaved"),
}
FA2_STEPS = COMMON | {"ALiBi": Step((70, 300), 2, alibi=True, options={"softcap": 5.0})}
FA3_STEPS = COMMON | {
    "packed": Step(
        (70, 0, 300),
        (1, 90, 2),
        True,
        page_size=16,
        rotary="halves",
        rotary_positions=True,
        options={"chunk": 64},
    ),
    "qv": Step((70, 300), append=True, heads=16, key_heads=1, latent="qv"),
    "float8": Step((70, 300), dim=128, float8=True),
}


def run(function, step, device, **names):
    call, names = Call(step, device), NAMES | names
    keywords = {names.get(name, name): value for name, value in call.keywords.items()}
    results = function(*call.qkv, return_softmax_lse=True, **keywords)
    call.check(
        *results[:2], queries_advance=bool({"causal", "window", "chunk"} & set(step.options))
    )
    return results


@pytest.mark.parametrize("name", FA2_STEPS)
def test_fa2_with_kvcache(device, name):
    assert (
        len(run(fa2.flash_attn_with_kvcache, FA2_STEPS[name], device, page_table="block_table"))
        == 2
    )


@pytest.mark.parametrize("name", FA3_STEPS)
def test_fa3_with_kvcache(device, name):
    assert len(run(fa3.flash_attn_with_kvcache, FA3_STEPS[name], device)) == 4


def test_fa3_private_forward():
    def forward(*qkv, return_softmax_lse, **keywords):
        return fa3._flash_attn_forward(*qkv, **keywords)

    names = {"new_k": "k_new", "new_v": "v_new", "seqused_k": "seqused_k"}
    names |= {"cache_index": "kv_batch_idx", "left_padding": "leftpad_k"}
    run(forward, COMMON["everything"], "cpu", **names, rotary_positions="seqlens_rotary")
    run(forward, FA3_STEPS["packed"], "cpu", **names, rotary_positions="seqlens_rotary")


@pytest.mark.parametrize(("mirror", "empty_lse"), [(fa2, math.inf), (fa3, -math.inf)])
def test_an_integer_length_in_a_larger_cache(mirror, empty_lse):
    q, caches = randn(2, 1, 8, 64), randn(2, 5, 40, 2, 64)
    out = mirror.flash_attn_with_kvcache(q, *caches, cache_seqlens=30)
    torch.testing.assert_close(out, tilewise.attention(q, *caches[:, :2, :30]))
    out, lse, *_ = mirror.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=0, return_softmax_lse=True
    )
    assert not out.any() and (lse == empty_lse).all()


def test_fa2_varlen_with_a_block_table(device):
    call = Call(Step((70, 5, 300), (1, 5, 90), page_size=16, options={"causal": True}), device)
    offsets = call.keywords["cu_seqlens_q"], torch.tensor([0, 70, 75, 375], device=device)
    keywords = {"causal": True, "block_table": call.keywords["page_table"]}
    call.check(fa2.flash_attn_varlen_func(*call.qkv, *offsets, 90, 300, **keywords))


def test_fa2_private_forward_with_left_padding(device):
    q, (k, v) = randn(4, 8, 64, device=device), randn(2, 100, 2, 64, device=device)
    queries, keys, padding = (
        torch.tensor(x, device=device) for x in ([0, 1, 4], [0, 40, 100], [0, 7])
    )
    k[40:47] = v[40:47] = math.nan
    arguments = (q, k, v, queries, keys, 3, 60, 0.0, None, False)
    out = fa2._flash_attn_varlen_forward(*arguments, leftpad_k=padding)[0]
    expected = tilewise.attention(q[None, 1:], k[None, 47:], v[None, 47:])[0]
    torch.testing.assert_close(out[1:], expected, atol=5e-3, rtol=2e-2)


def test_fa3_func_takes_qv():
    call = Call(Step((50,), 3, heads=4, key_heads=1, latent="qv"), "cpu")
    q, k, v = call.qkv
    call.check(fa3.flash_attn_func(q, k[:, :50], v[:, :50], qv=call.keywords["qv"]))


def test_scheduler_metadata_changes_nothing():
    q, caches, lengths = randn(2, 1, 8, 64), randn(2, 2, 40, 2, 64), torch.tensor([9, 40])
    metadata = fa3.get_scheduler_metadata(2, 1, 40, 8, 2, 64, lengths)
    assert metadata.dtype == torch.int32
    assert_same_bits(
        fa3.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, scheduler_metadata=metadata),
        fa3.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths),
    )


def test_combine(device):
    outs, lses = (
        torch.randn(5, 2, 3, 4, 24, device=device),
        3 * torch.randn(5, 2, 3, 4, device=device),
    )
    lses[2, 1] = -math.inf
    expected = (lses.softmax(0)[..., None] * outs).sum(0)
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses), (expected, lses.logsumexp(0)))
    given = torch.empty_like(expected, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses, given)[0] is given
    torch.testing.assert_close(given, expected.half())


def test_the_shared_prefix_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "shared_prefix.py"))
    assert "keys instead of" in capsys.readouterr().out
