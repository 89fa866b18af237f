import contextlib
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import checks
import reference
import tilewise
from checks import assert_same_bits, random_qkv
from tilewise import flash_attn


def recovered_mask(device, batch, heads, queries, keys=64, **options):
    """With equal scores and the identity as v, each output is one weight."""
    q = torch.zeros(batch, queries, heads, 64, device=device, dtype=torch.bfloat16)
    k = q.new_zeros(batch, keys, heads, 64)
    v = torch.eye(keys).to(q)[:, None].expand(batch, keys, heads, keys)
    blocks = [tilewise.attention(q, k, block, **options) for block in v.split(64, -1)]
    return torch.cat(blocks, -1).transpose(1, 2).cpu() != 0


@pytest.mark.parametrize("state", [0, 2**63 - 1, -5, [12345, 2**40]], ids=str)
def test_every_device_draws_the_documented_mask(device, state):
    seed = state if isinstance(state, int) else torch.tensor(state, device=device)
    mask = recovered_mask(
        device, 2, 3, 200, 320, dropout_p=0.3, dropout_seed=seed, align="top_left"
    )
    expected = reference.dropout_mask(
        0.3, seed, range(2), range(3), torch.arange(200), torch.arange(320)
    )
    assert_same_bits(mask, expected)


def test_a_shard_draws_its_part_of_the_mask(device):
    options = {"dropout_p": 0.5, "dropout_seed": 7, "align": "top_left"}
    whole = recovered_mask(device, 2, 4, 150, 192, **options)
    part = recovered_mask(
        device, 2, 1, 50, 64, query_offset=100, key_offset=77, head_offset=3, **options
    )
    assert_same_bits(part, whole[:, 3:, 100:, 77:141])


@pytest.mark.parametrize("rate", [2**-16, 0.1, 0.5, 0.999])
def test_the_rate_is_exact(device, rate):
    dropped = ~recovered_mask(device, 16, 8, 512, dropout_p=rate, dropout_seed=1)
    count = dropped.numel()
    assert abs(dropped.sum() - rate * count) < 4.5 * math.sqrt(count * rate * (1 - rate))


def test_draws_are_independent(device):
    """Products of two or four fair signs average zero, along every axis and between seeds."""
    masks = [recovered_mask(device, 4, 4, 128, 128, dropout_p=0.5, dropout_seed=s) for s in (1, 2)]
    signs = 2 * torch.stack(masks).float() - 1

    def times_neighbour(x, axis, lag):
        count = x.shape[axis] - lag
        return x.narrow(axis, 0, count) * x.narrow(axis, lag, count)

    pairs = [times_neighbour(signs, axis, 1) for axis in range(5)]
    pairs += [times_neighbour(signs, axis, lag) for axis in (3, 4) for lag in (2, 8, 64)]
    rectangles = [times_neighbour(pairs[4], axis, 1) for axis in (2, 3)]
    for products in pairs + rectangles:
        assert abs(products.sum()) < 4.5 * math.sqrt(products.numel())


def test_a_rate_of_one_gives_zeros(device):
    results = checks.check(*random_qkv(device), dropout_p=1.0, dropout_seed=0)
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


def test_the_mask_follows_manual_seed(device):
    qkv = random_qkv(device)

    def two_calls(seed):
        torch.manual_seed(seed)
        return [tilewise.attention(*qkv, dropout_p=0.5) for _ in range(2)]

    first, second = two_calls(1)
    assert_same_bits(two_calls(1), [first, second])
    assert not torch.equal(first, second)
    assert not torch.equal(first, two_calls(2)[0])


@pytest.mark.parametrize("seed", [0, 2**63 + 12345])
def test_every_route_draws_the_same_state(device, seed):
    """A checkpoint may be replayed by another route. On a GPU, an eager call draws on the host."""
    qkv = random_qkv(device)

    def run(attend):
        torch.manual_seed(seed)
        torch.rand(1000, device=device)
        return [attend(), attend(), torch.rand(4, device=device)]

    def with_explicit_state():
        state = torch.randint(2**62, (2,), device=device)
        return tilewise.attention(*qkv, dropout_p=0.5, dropout_seed=state)

    expected = run(with_explicit_state)
    assert_same_bits(run(lambda: dropped(*qkv)), expected)
    assert_same_bits(run(lambda: torch.func.vjp(dropped, *qkv)[0]), expected)


def test_every_form_of_a_seed_gives_one_mask(device):
    qkv = random_qkv(device)

    def results(seed, create_graph=False):
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = tilewise.attention(*leaves, dropout_p=0.5, dropout_seed=seed)
        return [out, *torch.autograd.grad(out, leaves, qkv[0], create_graph=create_graph)]

    expected = results(torch.tensor([7, -9], device=device))
    for seed in ((7, -9), (7, 2**64 - 9), torch.tensor([7, -9], dtype=torch.int32)):
        assert_same_bits(results(seed), expected)
        assert_same_bits(results(seed, create_graph=True), expected)


@pytest.mark.parametrize("seed", [2**64, -(2**63) - 1, (1.5, 2)])
def test_every_route_refuses_a_seed_that_it_would_have_to_round(seed):
    for context in (contextlib.nullcontext(), FlopCounterMode(display=False)):
        with context, pytest.raises(TypeError, match="dropout_seed must be an integer of 64 bits"):
            tilewise.attention(*random_qkv(), dropout_p=0.5, dropout_seed=seed)


def dropped(q, k, v):
    return tilewise.attention(q, k, v, dropout_p=0.5)


def identity_problem(device):
    """Here out is the weights that the forward kept, and dv those that the backward kept."""
    q, k, _ = random_qkv(device, shape=(1, 64, 1, 64))
    identity = torch.eye(64).to(q)[None, :, None]
    return q, k, identity, identity


def assert_one_mask(results):
    kept = results["out"][0, :, 0] != 0
    assert 0.4 < kept.float().mean() < 0.6
    assert_same_bits(results["dv"][0, :, 0].T != 0, kept)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(device, reentrant):
    *qkv, grad_out = identity_problem(device)
    q, k, v = (x.clone().requires_grad_() for x in qkv)
    out = checkpoint(dropped, q, k, v, use_reentrant=reentrant)
    out.backward(grad_out)
    assert_one_mask({"out": out, "dv": v.grad})


@pytest.mark.parametrize("mode_first", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_checkpoint_can_be_replayed_by_another_route(device, mode_first, stacked):
    def attend(*qkv):
        if stacked:
            return flash_attn.flash_attn_qkvpacked_func(torch.stack(qkv, 2), 0.5)
        return dropped(*qkv)

    *qkv, grad_out = identity_problem(device)
    q, k, v = (x.clone().requires_grad_() for x in qkv)
    contexts = [contextlib.nullcontext(), FlopCounterMode(display=False)]
    with contexts[mode_first]:
        out = checkpoint(attend, q, k, v, use_reentrant=False)
    with contexts[not mode_first]:
        out.backward(grad_out)
    assert_one_mask({"out": out, "dv": v.grad})


def test_only_a_given_seed_is_saved(device):
    """A drawn one is a tensor in some runs of a checkpoint, and a pair in others."""
    q, k, v = (x.requires_grad_() for x in random_qkv(device))
    seed = torch.tensor([1, 2], device=device)
    plain, drawn = tilewise.attention(q, k, v), dropped(q, k, v)
    assert len(drawn.grad_fn.saved_tensors) == len(plain.grad_fn.saved_tensors)
    out = tilewise.attention(q, k, v, dropout_p=0.5, dropout_seed=seed)
    seed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(q)


@pytest.mark.parametrize(
    ("device", "budget", "checkpointed"),
    [
        ("cpu", 1, True),
        ("cpu", 0, False),
        ("cpu", 0, True),
        pytest.param("cuda", 0, False, marks=pytest.mark.gpu),
    ],
)
def test_compiled_recomputation_replays_the_mask(device, budget, checkpointed):
    def twice(*qkv):
        first = checkpoint(dropped, *qkv, use_reentrant=False) if checkpointed else dropped(*qkv)
        return first, dropped(*qkv).detach()

    torch.compiler.reset()
    compiled, problem = torch.compile(twice, fullgraph=True), identity_problem(device)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        steps = [checks.differentiate(compiled, *problem) for _ in range(2)]
    for step in steps:
        assert_one_mask(step)
    masks = [output != 0 for step in steps for output in list(step.values())[:2]]
    assert len(torch.stack(masks).unique(dim=0)) == 4


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_new_mask():
    problem = identity_problem("cuda")
    graph = torch.cuda.CUDAGraph()
    checks.differentiate(dropped, *problem)
    with torch.cuda.graph(graph):
        results = checks.differentiate(dropped, *problem)
    masks = []
    for _ in range(2):
        graph.replay()
        assert_one_mask(results)
        masks.append(results["out"] != 0)
    assert not torch.equal(*masks)
