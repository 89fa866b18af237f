"""torch.compile, export, torch.func and autocast."""

import contextlib
import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import checks
import reference
import tilewise
from cases import Case
from checks import assert_same_bits, random_qkv
from tilewise import flash_attn, flash_attn_interface
from tilewise._options import Options
from tilewise.torch import scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "case",
    [
        Case(9, 12, heads=4, group=2, dim=8, value_dim=6, strides="sliced"),
        Case(9, 9, dim=8, strides="heads first", options={"heads_first": True, "chunk": 2}),
        Case(9, 12, dim=8, alibi=True, sinks=True, query_layout="packed", key_layout="lengths"),
    ],
    ids=["dense", "heads first", "packed"],
)
def test_opcheck(case):
    tensors, keywords = case.build("cpu", torch.float32)
    q, k, v, grad_out = (x.nan_to_num_() for x in tensors[:4])
    options = Options(**keywords)
    outputs = torch.ops.tilewise.attention(q, k, v, *options)
    torch.library.opcheck(
        torch.ops.tilewise.attention_backward, (q, k, v, *outputs, grad_out, None, *options)
    )
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(torch.ops.tilewise.attention, (*leaves, *options))


def test_fake_results_have_the_real_strides():
    pick = random.Random(0)

    def layouts(q, v, heads_first):
        options = Options(heads_first=heads_first)
        outputs = torch.ops.tilewise.attention(q, q, v, *options)
        gradients = torch.ops.tilewise.attention_backward(q, q, v, *outputs, v, None, *options)
        return [
            (x.dtype, x.shape, [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1])
            for x in (*outputs, *gradients)
        ]

    for _ in range(100):
        order, shape = pick.sample(range(4), 4), [pick.randint(1, 3) for _ in range(4)]
        whole = torch.empty_permuted([n + pick.choice([0, 0, 1]) for n in shape], order).zero_()
        q = whole[tuple(slice(n) for n in shape)]
        v, heads_first = q[..., : pick.choice([1, 3])], pick.random() < 0.7
        fakes = (torch.empty_strided(x.shape, x.stride(), device="meta") for x in (q, v))
        assert layouts(*fakes, heads_first) == layouts(q, v, heads_first), (q.shape, q.stride())


def in_a_mode():
    return FlopCounterMode(display=False)


def compiled_autograd():
    return torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    )


def test_compiled_autograd():
    q, k, v = random_qkv(dtype=torch.float32, shape=(2, 9, 2, 8))
    keywords = {"bias": torch.randn(9, 9), "dropout_p": 0.5, "dropout_seed": (1, 2)}
    expected = checks.differentiate(tilewise.attention, q, k, v, q, **keywords)["dq"]
    leaf = q.clone().requires_grad_()
    out = tilewise.attention(leaf, k, v, **keywords)
    with compiled_autograd():
        out.backward(q)
    assert_same_bits(leaf.grad, expected)


@pytest.mark.parametrize("learned", ["q", "sinks", "bias", "by_head", "by_key"])
@pytest.mark.parametrize("backward_scope", [contextlib.nullcontext, in_a_mode, compiled_autograd])
def test_any_one_tensor_can_be_the_only_one_to_learn(learned, backward_scope):
    q, k, v = random_qkv(dtype=torch.float64, shape=(2, 9, 2, 8))
    shapes = {"sinks": (2,), "bias": (9, 9), "by_head": (2,), "by_key": (9,)}
    tensors = {name: torch.randn(shape).double() for name, shape in shapes.items()} | {"q": q}

    def gradient(attend, scope):
        x = tensors | {learned: tensors[learned].clone().requires_grad_()}

        def score_mod(score, _batch, head, _query, key):
            return score * x["by_head"][head] + x["by_key"][key]

        out = attend(x["q"], k, v, sinks=x["sinks"], bias=x["bias"], score_mod=score_mod)[0]
        with scope():
            out.backward(v)
        return x[learned].grad

    expected = gradient(reference.attention, contextlib.nullcontext)
    torch.testing.assert_close(gradient(checks.native, backward_scope), expected)


def with_options(q, k, v):
    sinks, lengths = v[0, 0, :, 0], torch.full((len(q),), k.shape[1] - 2)
    return checks.native(
        q, k, v, causal=True, window=(q.shape[1] // 2, None), sinks=sinks, seqused_k=lengths
    )


def packed_with_tensor_max_seqlen(*qkv):
    offsets = torch.arange(len(qkv[0]) + 1, dtype=torch.int32) * qkv[0].shape[1]
    longest = offsets.diff().max()
    packed = (x.flatten(0, 1) for x in qkv)
    return flash_attn.flash_attn_varlen_func(*packed, offsets, offsets, longest, longest).view_as(
        qkv[0]
    )


FRONT_ENDS = {
    "native": with_options,
    "seeded dropout": lambda *qkv: tilewise.attention(*qkv, dropout_p=0.5, dropout_seed=3),
    "flash_attn": lambda *qkv: flash_attn.flash_attn_func(*qkv, causal=True),
    "flash_attn_interface": lambda *qkv: flash_attn_interface.flash_attn_func(*qkv, softcap=3.0),
    "packed": packed_with_tensor_max_seqlen,
    "sdpa": lambda *qkv: scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(
        1, 2
    ),
    "sdpa broadcast": lambda q, k, v: scaled_dot_product_attention(q, k[0], v[0, :1]),
}


@pytest.mark.parametrize("attend", FRONT_ENDS.values(), ids=FRONT_ENDS)
def test_one_compiled_graph_serves_every_size(attend):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (2, 20, 4, 8)), ("fail_on_recompile", (3, 37, 4, 8))):
        qkv = random_qkv(dtype=torch.float32, shape=shape)
        with torch.compiler.set_stance(stance):
            actual = checks.differentiate(compiled, *qkv, qkv[0])
        torch.testing.assert_close(actual, checks.differentiate(attend, *qkv, qkv[0]))


def test_a_first_call_can_be_a_compiled_one():
    checks.run_python("""
        import torch, tilewise
        x = torch.ones(1, 4, 2, 8)
        out = torch.compile(tilewise.attention, fullgraph=True, backend="eager")(x, x, x)
        torch.testing.assert_close(out, x)
    """)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return tilewise.attention(x, x, x, causal=True)

    sizes = ({1: torch.export.Dim("tokens")},)
    program = torch.export.export(
        Layer(), (torch.randn(2, 9, 4, 8),), dynamic_shapes=sizes, strict=strict
    )
    assert "tilewise.attention" in str(program.graph)
    x = torch.randn(2, 31, 4, 8)
    assert_same_bits(program.module()(x), Layer()(x))


def test_meta_tensors():
    q, v = torch.empty(2, 9, 4, 8, device="meta"), torch.empty(2, 9, 4, 5, device="meta")
    results = checks.differentiate(checks.native, q, q, v, v)
    assert [x.shape for x in results.values()] == [v.shape, (2, 4, 9), q.shape, q.shape, v.shape]


@pytest.mark.parametrize("with_sinks", [False, True])
def test_vmap_of_grad(with_sinks):
    q, k = torch.randn(2, 2, 3, 9, 4, 8, dtype=torch.float64)
    v, sinks = k[:, 0].cos(), torch.randn(3, 4, dtype=torch.float64)

    def gradients(attend):
        def loss(q, k, v, sinks):
            out, lse = attend(q, k, v, causal=True, sinks=sinks if with_sinks else None)
            return out.square().sum() + lse.sum()

        return torch.func.grad(loss, (0, 1, 2, 3))

    actual = torch.vmap(gradients(checks.native), (1, 1, None, 0))(q, k, v, sinks)
    each = [gradients(reference.attention)(q[:, i], k[:, i], v, sinks[i]) for i in range(3)]
    torch.testing.assert_close(actual, [torch.stack(x) for x in zip(*each, strict=True)])


def test_jacobian():
    qkv = random_qkv(dtype=torch.float64, shape=(1, 3, 2, 4))
    expected = torch.func.jacrev(reference.attention, (0, 1, 2))(*qkv)
    torch.testing.assert_close(torch.func.jacrev(checks.native, (0, 1, 2))(*qkv), expected)


def test_vjp_and_batched_gradients():
    q, k, v = random_qkv(dtype=torch.float64, shape=(1, 3, 2, 4))

    def results(attend):
        def of_q(q):
            return attend(q, k, v)[0]

        return torch.func.vjp(of_q, q)[1](v), torch.autograd.functional.jacobian(
            of_q, q, vectorize=True
        )

    torch.testing.assert_close(results(checks.native), results(reference.attention))


Q, K, V = torch.randn(3, 2, 9, 2, 8, generator=torch.Generator().manual_seed(0))
LSE = K[..., 0].mT
CALLS = {
    "plain": lambda x: tilewise.attention(x, K, V),
    "masked": lambda x: tilewise.attention(x, K, V, bias=K[0, :, 0, 0]),
    "cache": lambda x: tilewise.attention(x, K, V, qv=Q),
    "merge": lambda x: tilewise.merge([x, V], [LSE, -LSE])[0],
    "backward": lambda x: tilewise.attention_backward(x, Q, K, V, V, LSE)[0],
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def through_dual(call):
    with forward_ad.dual_level():
        return call(forward_ad.make_dual(Q, K))


def through_jvp(call):
    return torch.func.jvp(call, (Q,), (K,))


@every_call
@pytest.mark.parametrize(
    "through", [through_dual, through_jvp, torch.compile(through_jvp, backend="aot_eager")]
)
def test_forward_mode_is_refused(through, call):
    with pytest.raises(NotImplementedError, match="forward-mode"):
        through(call)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (CALLS["cache"], "no backward with qv"),
        (CALLS["merge"], "no backward with merge"),
        (lambda x: tilewise.attention(Q, K, V, alibi_slopes=x[0, 0, :, 0]), "gets no gradient"),
    ],
)
def test_a_transform_loses_no_gradient_in_silence(call, message):
    with pytest.raises(NotImplementedError, match=message):
        torch.func.grad(lambda x: call(x).sum())(Q)
    out = torch.vmap(call)(torch.stack((Q, K)).requires_grad_())
    assert_same_bits(out[1].detach(), call(K))
    with pytest.raises(NotImplementedError, match=message):
        out.sum().backward()


@every_call
def test_functionalize(call):
    assert_same_bits(torch.func.functionalize(call)(Q), call(Q))


@every_call
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_of_real_tensors_holds_the_call(call, pre_dispatch):
    assert_same_bits(make_fx(call, pre_dispatch=pre_dispatch)(Q.clone())(K), call(K))


def test_autocast(device):
    q, k, v = random_qkv(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        actual = tilewise.attention(q, k, v.bfloat16())
        assert tilewise.attention(*random_qkv(dtype=torch.float64)).dtype == torch.float64
    assert_same_bits(actual, tilewise.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_selective_checkpointing_sees_the_operator():
    seen = []

    def policy(_context, operator, *_, **__):
        seen.append(operator)
        return checkpoint.CheckpointPolicy.MUST_SAVE

    def attend(*qkv):
        contexts = checkpoint.create_selective_checkpoint_contexts(policy)
        return checkpoint.checkpoint(
            tilewise.attention, *qkv, use_reentrant=False, context_fn=lambda: contexts
        )

    checks.check(*random_qkv(), attend=attend)
    assert torch.ops.tilewise.attention.default in seen
