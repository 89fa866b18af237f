"""The native calls' arguments, results and errors."""

import weakref

import pytest
import torch

import checks
import tilewise
from cases import Case
from checks import assert_same_bits, random_qkv

Q, K, V = (torch.zeros(2, 10, 4, 8) for _ in "qkv")
MISTAKES = {
    "rank": ((Q[0], K[0], V[0]), {}, ValueError, r"\[10, 4, 8\]"),
    "scalars": ((Q.sum(), K.sum(), V.sum()), {"return_lse": True}, ValueError, "q must be"),
    "rank 6": ((Q[None, None], K, V), {}, ValueError, "q has 6"),
    "heads": ((Q, K[:, :, :3], V[:, :, :3]), {}, ValueError, "q has 4 and k has 3"),
    "no key heads": ((Q, K[:, :, :0], V[:, :, :0]), {}, ValueError, "k has 0"),
    "head size": ((Q, K[..., :5], V), {}, ValueError, "8 and 5"),
    "heads first": ((Q, K[:1], V[:1]), {"heads_first": True}, ValueError, "tokens before heads"),
    "mixed types": ((Q, K.half(), V), {}, TypeError, "float32.*float16"),
    "integers": ((Q.int(), K.int(), V.int()), {}, TypeError, "int32"),
    "8 bits": (
        (Q, K.to(torch.float8_e4m3fn), V),
        {},
        TypeError,
        "k must be float32.*but is float8",
    ),
    "mixed libraries": ((Q, K.numpy(), V), {}, TypeError, "k must be a torch.Tensor.*ndarray"),
    "missing v": ((Q, K, None), {}, TypeError, "NoneType"),
    "lists": (([1.0], [1.0], [1.0]), {}, TypeError, "q must be.*list"),
    "scale": ((Q, K, V), {"scale": "big"}, TypeError, "scale must be a number.*'big'"),
    "window": ((Q, K, V), {"window": 5}, TypeError, "pair"),
    "window side": ((Q, K, V), {"window": (-1, 0)}, ValueError, "negative"),
    "chunk": ((Q, K, V), {"chunk": 1.5}, TypeError, "chunk must be an integer"),
    "align": ((Q, K, V), {"align": "left"}, ValueError, "'top_left', but is 'left'"),
    "dropout": ((Q, K, V), {"dropout_p": 1.5}, ValueError, "1.5"),
    "huge softcap": ((Q, K, V), {"softcap": 3e38}, ValueError, r"0 for none, but is 3e\+38"),
    "tiny softcap": ((Q, K, V), {"softcap": 1e-42}, ValueError, "0 for none, but is 1e-42"),
    "sinks": ((Q, K, V), {"sinks": torch.zeros(3)}, ValueError, r"\[4\].*\[3\]"),
    "sinks as a list": ((Q, K, V), {"sinks": [0.0] * 4}, TypeError, "sinks must be a torch.Tensor"),
    "seed": ((Q, K, V), {"dropout_seed": [1, 2]}, TypeError, r"a tuple of two.*\[1, 2\]"),
    "sparse": ((Q.to_sparse(), K, V), {}, TypeError, "q must be a strided.*sparse_coo"),
    "learned scale": (
        (Q, K, V),
        {"scale": torch.ones((), requires_grad=True)},
        NotImplementedError,
        "scale gets no gradient",
    ),
    "learned slopes": (
        (Q, K, V),
        {"alibi_slopes": torch.ones(4, requires_grad=True)},
        NotImplementedError,
        "alibi_slopes",
    ),
}


@pytest.mark.parametrize(("qkv", "options", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(qkv, options, error, message):
    with pytest.raises(error, match=message):
        tilewise.attention(*qkv, **options)


def test_a_nested_tensor_is_named():
    x = torch.nested.nested_tensor([Q[0], Q[1, :3]], layout=torch.jagged)
    with pytest.raises(NotImplementedError, match=r"nested tensors.*cu_seqlens_q"):
        tilewise.attention(x, x, x)


def test_flags_are_taken_by_their_truth():
    q = Q.clone().requires_grad_()
    assert len(tilewise.attention(q, K, V, return_lse=1)) == 2
    assert tilewise.attention(q, K, V, return_lse=None).shape == Q.shape


def test_results_own_memory_that_can_be_released(device):
    """As sharded training does with its activations."""
    q, k, v = (x.requires_grad_() for x in random_qkv(device))
    out, lse = checks.native(q, k, v)
    for result in (out, lse, *torch.autograd.grad(out, (q, k, v), q)):
        assert result.untyped_storage().nbytes() == result.nbytes and result._base is None
        result.untyped_storage().resize_(0)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("name", ["seqused_k", "bias"])
def test_hooks_get_all_that_is_saved(name, return_lse):
    q, k, v = random_qkv(dtype=torch.float32)
    array = torch.tensor([30, 70]) if name == "seqused_k" else torch.randn(100, 100)
    expected = checks.differentiate(tilewise.attention, q, k, v, q, **{name: array})["dq"]
    leaf, given = q.clone().requires_grad_(), array.clone()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.numpy(force=True).copy(), torch.tensor
    ):
        results = tilewise.attention(leaf, k, v, return_lse=return_lse, **{name: given})
    reference = weakref.ref(given)
    del given
    assert reference() is None
    (results[0] if return_lse else results).backward(q)
    assert_same_bits(leaf.grad, expected)


@pytest.mark.gpu
def test_mistakes_on_a_gpu():
    with pytest.raises(ValueError, match="one device"):
        tilewise.attention(Q.cuda().half(), K.half(), V.half())
    with pytest.raises(NotImplementedError):
        tilewise.attention(Q.cuda().double(), K.cuda().double(), V.cuda().double())


def test_results_are_contiguous_and_statistics_float32(device):
    (q, k, v, *_), _ = Case(50, 70, heads=3, strides="heads first").build(device, torch.bfloat16)
    out, lse = checks.native(q, k, v)
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    assert (lse.shape, lse.dtype) == ((2, 3, 50), torch.float32)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_same_bits(tilewise.attention(q, k, v), out)


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_heads_first(device, layout):
    case = Case(50, 70, 3, heads=4, group=2, query_layout=layout, key_layout=layout)
    tensors, options = case.build(device, torch.bfloat16)

    def attend(*qkv):
        out, lse = checks.native(*(x.transpose(-2, -3) for x in qkv), heads_first=True, **options)
        return out.transpose(-2, -3), lse

    checks.check(*tensors, attend=attend, **options)


def test_a_gradient_through_the_lse_alone(device):
    q, k, v = random_qkv(device)
    grad_lse = torch.randn(2, 4, 100).to(device)
    expected = checks.check(q, k, v, torch.zeros_like(q), grad_lse)
    assert_same_bits(checks.differentiate(checks.native, q, k, v, None, grad_lse), expected)


def test_only_the_sinks_need_a_gradient():
    q, k, v = random_qkv(dtype=torch.float32)
    sinks = torch.nn.Parameter(torch.randn(4))
    tilewise.attention(q, k, v, sinks=sinks).backward(q)
    assert_same_bits(sinks.grad, checks.check(q, k, v, q, sinks=sinks.detach())["dsinks"])


def test_the_public_backward_equals_autograd():
    case = Case(60, 80, alibi=True, sinks=True, through_lse=True, options={"window": (9, 3)})
    (q, k, v, grad_out, grad_lse), options = case.build("cpu", torch.float64)
    options |= {"dropout_p": 0.2, "dropout_seed": 3, "sinks": options["sinks"].double()}
    out, lse, *expected = checks.check(q, k, v, grad_out, grad_lse, **options).values()
    actual = tilewise.attention_backward(grad_out, q, k, v, out, lse, grad_lse=grad_lse, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    with pytest.raises(ValueError, match=r"needs a seed.*that of its forward"):
        tilewise.attention_backward(grad_out, q, k, v, out, lse, dropout_p=0.2)


def test_shares_of_the_keys_add_up_as_in_ring_attention(device):
    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            out, lse = checks.native(q, k, v, **options)
            ctx.save_for_backward(q, k, v, out, lse)
            return out

        @staticmethod
        def backward(ctx, grad_out):
            q, k, v, out, lse = ctx.saved_tensors
            shares = [
                tilewise.attention_backward(
                    grad_out,
                    q,
                    k[:, i : i + 100],
                    v[:, i : i + 100],
                    out,
                    lse,
                    key_offset=i,
                    **options,
                )
                for i in range(0, 300, 100)
            ]
            dq, dk, dv = zip(*shares, strict=True)
            return torch.stack(dq).sum(0), torch.cat(dk, 1), torch.cat(dv, 1)

    options = {"causal": True, "align": "top_left", "dropout_p": 0.1, "dropout_seed": 5}
    checks.check(*random_qkv(device, shape=(1, 300, 2, 64)), attend=Ring.apply, **options)


def test_changing_an_input_before_the_backward_is_noticed():
    q, lengths = Q.clone().requires_grad_(), torch.tensor([5, 5])
    out = tilewise.attention(q, K, V, seqused_k=lengths)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_double_backward_is_refused():
    q = Q.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(tilewise.attention(q, K, V).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        gradient.sum().backward()


def test_a_lazily_negated_tensor():
    q, k, v = random_qkv(dtype=torch.float32)
    negated = torch.complex(v, v).conj().imag
    assert_same_bits(tilewise.attention(q, k, negated), tilewise.attention(q, k, -v))


def test_the_backward_names_an_unknown_keyword():
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(TypeError, match=r"^attention: .*unexpected keyword argument 'casual'"):
        tilewise.attention_backward(x, x, x, x, x, torch.zeros(1, 1, 4), casual=True)


def test_the_backward_takes_all_of_the_forward_s_keywords():
    (q, k, v), keywords = random_qkv(), {"causal": True, "return_lse": True}
    saved = (q, k, v, *tilewise.attention(q, k, v, **keywords))
    expected = tilewise.attention_backward(q, *saved, causal=True)
    assert_same_bits(tilewise.attention_backward(q, *saved, **keywords), expected)
