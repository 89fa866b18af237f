"""The mirrors of FlashAttention-2 and -3."""

import inspect
import math

import pytest
import torch

import checks
import reference
from checks import assert_same_bits, check, random_qkv
from tilewise import flash_attn_interface as fa3
from tilewise.flash_attn import flash_attn_interface as fa2


def none(names):
    return " ".join(f"{name}=None" for name in names.split())


VAR = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
TAIL = """dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0
    alibi_slopes=None deterministic=False return_attn_probs=False"""
MID = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
BWD = "dout q k v out softmax_lse"
SIDES = "window_size_left=-1 window_size_right=-1"
DESCALES = none("q_descale k_descale v_descale")
WINDOW = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL3 = f"""softmax_scale=None causal=False qv=None {DESCALES} {WINDOW} num_splits=1 pack_gqa=None
    deterministic=False sm_margin=0 return_attn_probs=False"""
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {TAIL}",
    fa2.flash_attn_qkvpacked_func: f"qkv {TAIL}",
    fa2.flash_attn_kvpacked_func: f"q kv {TAIL}",
    fa2.flash_attn_varlen_func: f"q k v {VAR} {TAIL} block_table=None",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL}",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {VAR} {TAIL}",
    fa2._wrapped_flash_attn_forward: f"q k v {MID} return_softmax",
    fa2._wrapped_flash_attn_varlen_forward: f"""q k v {VAR} dropout_p softmax_scale causal {SIDES}
        softcap=0.0 alibi_slopes=None return_softmax=False {none("block_table leftpad_k seqused_k")}
        zero_tensors=False num_splits=0""",
    fa2._wrapped_flash_attn_backward: f"{BWD} dq dk dv {MID} deterministic rng_state=None",
    fa2._wrapped_flash_attn_varlen_backward: f"""{BWD} dq dk dv {VAR} {MID} deterministic
        rng_state=None zero_tensors=False""",
    fa3.flash_attn_func: f"q k v {TAIL3}",
    fa3.flash_attn_varlen_func: f"q k v {VAR} seqused_q=None seqused_k=None {TAIL3}",
    fa3.flash_attn_qkvpacked_func: f"""qkv softmax_scale=None causal=False {DESCALES} {WINDOW}
        deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False""",
    fa3._flash_attn_forward: f"""q k v {none("k_new v_new qv out_ cu_seqlens_q cu_seqlens_k")}
        {none("cu_seqlens_k_new seqused_q seqused_k max_seqlen_q max_seqlen_k page_table")}
        {none("kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary")} {DESCALES}
        softmax_scale=None causal=False {SIDES} attention_chunk=0 softcap=0.0
        rotary_interleaved=True scheduler_metadata=None num_splits=1 pack_gqa=None sm_margin=0""",
    fa2.flash_attn_with_kvcache: f"""q k_cache v_cache {none("k v rotary_cos rotary_sin")}
        {none("cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale")} causal=False
        window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0
        return_softmax_lse=False""",
    fa3.flash_attn_with_kvcache: f"""q k_cache v_cache {none("k v qv rotary_cos rotary_sin")}
        {none("cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q")}
        {none("cu_seqlens_k_new max_seqlen_q rotary_seqlens")} {DESCALES} softmax_scale=None
        causal=False {WINDOW} rotary_interleaved=True scheduler_metadata=None num_splits=0
        pack_gqa=None sm_margin=0 return_softmax_lse=False""",
    fa3.flash_attn_combine: "out_partial lse_partial out=None out_dtype=None",
    fa3.get_scheduler_metadata: f"""batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv
        headdim cache_seqlens qkv_dtype=torch.bfloat16
        {none("headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size")} max_seqlen_k_new=0
        causal=False window_size=(-1,-1) attention_chunk=0 has_softcap=False num_splits=0
        pack_gqa=None sm_margin=0""",
    fa3._flash_attn_backward: f"""{BWD} {none("cu_seqlens_q cu_seqlens_k sequed_q sequed_k")}
        {none("max_seqlen_q max_seqlen_k dq dk dv softmax_scale")} is_causal=False {SIDES}
        softcap=0.0 deterministic=False sm_margin=0""",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    spec = inspect.getfullargspec(function)  # ring-flash-attn reads them this way.
    defaults = [f"={value!r}".replace(" ", "") for value in spec.defaults or ()]
    defaults = [""] * (len(spec.args) - len(defaults)) + defaults
    assert [a + b for a, b in zip(spec.args, defaults, strict=True)] == SIGNATURES[function].split()


def packing(device):
    """Offsets for 200 tokens, with a longest length that is too small: it is only a hint."""
    offsets = torch.tensor([0, 130, 130, 190], dtype=torch.int32, device=device)
    return (offsets, offsets, 64, 64), {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


def stack(*parts):
    return torch.stack(parts, -3)


def test_flash_attn_2(device):
    slopes = torch.rand(4).to(device)
    tail = (0.0, 0.2, False, (30, 5), 10.0, slopes)
    options = {"scale": 0.2, "window": (30, 5), "softcap": 10.0, "alibi_slopes": slopes}
    for attend in (
        lambda q, k, v: fa2.flash_attn_func(q, k, v, *tail),
        lambda q, k, v: fa2.flash_attn_qkvpacked_func(stack(q, k, v), *tail),
        lambda q, k, v: fa2.flash_attn_kvpacked_func(q, stack(k, v), *tail, True, True)[:2],
    ):
        check(*random_qkv(device), attend=attend, **options)

    var, packed = packing(device)
    for attend in (
        lambda q, k, v: fa2.flash_attn_varlen_func(q, k, v, *var, *tail),
        lambda q, k, v: fa2.flash_attn_varlen_qkvpacked_func(stack(q, k, v), *var[1:3], *tail),
        lambda q, k, v: fa2.flash_attn_varlen_kvpacked_func(q, stack(k, v), *var, *tail),
    ):
        check(*random_qkv(device, shape=(200, 4, 64)), attend=attend, **options, **packed)


def test_flash_attn_3(device):
    given = {
        "softmax_scale": 0.2,
        "causal": True,
        "window_size": (30, -1),
        "attention_chunk": 50,
        "sm_margin": 8,
        "return_attn_probs": True,
    }
    options = {"scale": 0.2, "causal": True, "window": (30, None), "chunk": 50}
    q, k, v = random_qkv(device)
    check(q[:, :70], k, v, attend=lambda *qkv: fa3.flash_attn_func(*qkv, **given), **options)
    check(
        q, k, v, attend=lambda *qkv: fa3.flash_attn_qkvpacked_func(stack(*qkv), **given), **options
    )

    def in_a_row(*qkv):
        return fa3.flash_attn_qkvpacked_func(torch.cat(qkv, 2), num_heads_q=4, **given)

    check(q, k[:, :, :2], v[:, :, :2], attend=in_a_row, **options)

    var, packed = packing(device)
    used_q, used_k = torch.tensor([[100, 0, 60], [130, 0, 7]], dtype=torch.int32, device=device)
    check(
        *random_qkv(device, shape=(200, 4, 64)),
        attend=lambda *qkv: fa3.flash_attn_varlen_func(*qkv, *var, used_q, used_k, **given),
        **options | packed | {"seqused_q": used_q, "seqused_k": used_k},
    )


def test_each_keeps_its_own_lse_for_a_row_with_no_key(device):
    q, k, v = random_qkv(device)
    qkv = q, k[:, :60], v[:, :60]
    _, lse2, weights = fa2.flash_attn_func(*qkv, causal=True, return_attn_probs=True)
    _, lse3 = fa3.flash_attn_func(*qkv, causal=True, return_attn_probs=True)
    assert (lse2[..., :40] == math.inf).all() and (lse3[..., :40] == -math.inf).all()
    assert_same_bits(lse2[..., 40:], lse3[..., 40:])
    assert weights.numel() == 0


@pytest.mark.parametrize("packed", [False, True])
def test_returned_weights_are_negative_where_dropped(packed):
    q, k, v = random_qkv(dtype=torch.float64, shape=(1, 200, 2, 16))
    if packed:
        offsets = torch.tensor([0, 50, 190], dtype=torch.int32)
        out, _, weights = fa2.flash_attn_varlen_qkvpacked_func(
            stack(q, k, v)[0], offsets, 140, 0.25, return_attn_probs=True
        )
        out, v, weights = out[None, 50:190], v[:, 50:190], weights[1:]
    else:
        out, _, weights = fa2.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    assert weights.shape == (1, 2, 256, 256)
    weights = weights[..., : v.shape[1], : v.shape[1]]
    torch.testing.assert_close(weights.abs().sum(-1), torch.ones_like(weights[..., 0]))
    torch.testing.assert_close(torch.einsum("bhij,bjhd->bihd", weights.relu() / 0.75, v), out)


def by_private_functions(forward, backward):
    """Attention whose backward writes into views of NaN, and checks the row sums it returns."""

    class Private(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *qkv):
            out, lse, _, ctx.state = forward(*qkv)
            ctx.save_for_backward(*qkv, out, lse)
            return out

        @staticmethod
        def backward(ctx, grad_out):
            *qkv, out, lse = ctx.saved_tensors
            gradients = [torch.full_like(stack(x, x), math.nan)[..., 1, :, :] for x in qkv]
            sums = backward((grad_out, *qkv, out, lse), gradients, ctx.state)
            expected = (grad_out.float() * out.float()).sum(-1).mT
            assert sums.shape[-1] == (128 if out.dim() == 4 else 200 + 3 * 128)
            torch.testing.assert_close(sums[..., : lse.shape[-1]], expected, rtol=0, atol=1e-3)
            return tuple(gradients)

    return Private.apply


def test_private_functions_of_flash_attn_2(device):
    mid = (0.2, 0.1, True, 40, -1, 0.0, None)
    torch.manual_seed(1)
    state = torch.randint(2**62, (2,), device=device)
    options = {
        "scale": 0.1,
        "causal": True,
        "window": (40, 0),
        "dropout_p": 0.2,
        "dropout_seed": state,
    }

    def seeded(function, *arguments):
        torch.manual_seed(1)
        return function(*arguments)

    q, k, v = random_qkv(device)
    dense = by_private_functions(
        lambda *qkv: seeded(fa2._flash_attn_forward, *qkv, *mid, False),
        lambda saved, grads, state: fa2._flash_attn_backward(*saved, *grads, *mid, False, state),
    )
    check(q, k[:, :60], v[:, :60], attend=dense, **options)

    var, packed = packing(device)
    varlen = by_private_functions(
        lambda *qkv: seeded(fa2._flash_attn_varlen_forward, *qkv, *var, *mid),
        lambda saved, grads, state: fa2._flash_attn_varlen_backward(
            *saved, *grads, *var, *mid, False, state
        ),
    )
    check(*random_qkv(device, shape=(200, 4, 64)), attend=varlen, **options, **packed)


def test_private_functions_of_flash_attn_3(device):
    var, packed = packing(device)

    def forward(*qkv):
        out = torch.full_like(qkv[0], math.nan)
        results = fa3._flash_attn_forward(*qkv, out_=out, causal=True, **packed)
        assert results[0] is out
        return results

    def backward(saved, grads, _):
        return fa3._flash_attn_backward(*saved, *var[:2], None, None, *var[2:], *grads, None, True)

    attend = by_private_functions(forward, backward)
    check(*random_qkv(device, shape=(200, 4, 64)), attend=attend, causal=True, **packed)


def test_private_functions_compile():
    mid = (0.0, None, True, -1, -1, 0.0, None)

    def train(q, k, v):
        out, lse, _, _ = fa2._flash_attn_forward(q, k, v, *mid, False)
        gradients = [torch.empty_like(q) for _ in "qkv"]
        fa2._flash_attn_backward(q, q, k, v, out, lse, *gradients, *mid, False)
        return out, lse, *gradients

    qkv = random_qkv(dtype=torch.float64)
    expected = checks.differentiate(reference.attention, *qkv, qkv[0], causal=True)
    actual = torch.compile(train, fullgraph=True, backend="aot_eager")(*qkv)
    torch.testing.assert_close(actual, list(expected.values()))


def test_q_descale_needs_float8_queries():
    for call in (fa3.flash_attn_func, fa3._flash_attn_forward, fa3.flash_attn_with_kvcache):
        with pytest.raises(ValueError, match="q_descale is for a float8 q"):
            call(*random_qkv(), q_descale=torch.ones(1))


def test_a_negative_softcap_or_chunk_is_none():
    qkv = random_qkv()
    expected = fa2.flash_attn_func(*qkv)
    assert_same_bits(fa2.flash_attn_func(*qkv, softcap=-1.0), expected)
    actual = fa3.flash_attn_func(*qkv, softcap=-1.0, attention_chunk=-1)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("parts", [2, 3])
def test_stacked_inputs_give_what_their_parts_give(device, parts, create_graph):
    """In one the gradients are written in place. In the other they come from the operator."""
    q, *_ = qkv = random_qkv(device, shape=(200, 4, 64))
    offsets = torch.tensor([0, 30, 190], device=device)
    inputs = [x.requires_grad_() for x in (q, torch.stack(qkv[-parts:], 1))[parts - 2 :]]

    def results(attend, tensors, *sequences):
        torch.manual_seed(0)
        with checks.poisoned_allocator():
            out = attend(*tensors, *sequences, dropout_p=0.3, causal=True)
            return [out, *torch.autograd.grad(out, inputs, out.detach(), create_graph=create_graph)]

    sequences = (offsets, offsets, 160, 160)
    unstacked = (*inputs[:-1], *inputs[-1].unbind(1))
    expected = results(fa2.flash_attn_varlen_func, unstacked, *sequences)
    if parts == 2:
        actual = results(fa2.flash_attn_varlen_kvpacked_func, inputs, *sequences)
    else:
        actual = results(fa2.flash_attn_varlen_qkvpacked_func, inputs, offsets, 160)
    assert_same_bits(actual, expected)
    assert actual[0].grad_fn.name() == "TilewiseStackedAttentionBackward"
    if create_graph:
        with pytest.raises(NotImplementedError, match="double backward"):
            actual[-1].sum().backward()
