"""Four gloo processes on loopback, started once. Groups of 2, 3 and 4 of them run each case."""

import datetime
import itertools
import multiprocessing
import os
import queue
import random
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tilewise
from tilewise._options import Options
from tilewise.distributed import attention, shard, unshard
from tilewise.distributed._attention import _choose
from tilewise.distributed._ring import Ring
from tilewise.distributed._schedule import Rule, schedule
from tilewise.distributed._sharding import Sharding

TIMEOUT = datetime.timedelta(seconds=60)
GROUPS = {}


def join_group(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", TIMEOUT, 4, rank)
    # The small groups leave out rank 0, so that their ranks are not the world's.
    GROUPS.update({n: dist.new_group(list(range(4 - n, 4)), TIMEOUT) for n in (1, 2, 3, 4)})


def call(function, ranks, *arguments):
    return function(GROUPS[ranks], *arguments)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """start(ranks, function, *arguments) gives each rank's future."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "tilewise.distributed"])
    workers = [ProcessPoolExecutor(1, context) for _ in range(4)]
    store = tmp_path_factory.mktemp("ranks") / "store"
    for joined in [worker.submit(join_group, rank, store) for rank, worker in enumerate(workers)]:
        joined.result()
    yield lambda n, function, *rest: [w.submit(call, function, n, *rest) for w in workers[4 - n :]]
    for worker in workers:
        worker.shutdown()


@pytest.fixture
def run(start):
    return lambda *arguments: [future.result() for future in start(*arguments)]


def inputs(tokens, heads=12, key_heads=4, packed=False, dtype=torch.float64):
    torch.manual_seed(tokens)
    rows = (tokens,) if packed else (2, tokens)
    sizes = ((heads, 16), (key_heads, 16), (key_heads, 8), (heads, 8))
    return [torch.randn(*rows, *size).to(dtype) for size in sizes]


def differentiate(function, tensors, **keywords):
    *qkv, grad_out = tensors
    leaves = [x.clone().requires_grad_() for x in qkv]
    if "sinks" in keywords:
        keywords["sinks"] = keywords["sinks"].clone().requires_grad_()
    out = function(*leaves, **keywords)
    leaves += [keywords["sinks"]] if "sinks" in keywords else []
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]


def on_one_device(tensors, cu_seqlens=None, **keywords):
    packing = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    return differentiate(tilewise.attention, tensors, **packing, **keywords)


def on_all_ranks(group, tensors, layout="zigzag", **keywords):
    place = {"group": group, "dim": -3, "layout": layout}
    shards = [shard(x, **place) for x in tensors]
    results = differentiate(attention, shards, group=group, layout=layout, **keywords)
    for grad_sinks in results[4:]:
        dist.all_reduce(grad_sinks, group=group)
    return [unshard(x, **place) for x in results[:4]] + results[4:]


def random_case(seed):
    choose = random.Random(seed).choice
    tokens, packed = choose([1, 5, 48, 61, 203]), choose([False, True])
    tensors = inputs(tokens, key_heads=choose([1, 2, 3, 12]), packed=packed)
    keywords = {
        "causal": choose([True, True, False]),
        "window": choose([None, None, (7, None), (0, 3), (40, 11)]),
        "chunk": choose([0, 0, 0, 19]),
        "softcap": choose([0.0, 2.0]),
        "alibi_slopes": choose([None, None, torch.rand(12)]),
        "dropout_p": choose([0.0, 0.0, 0.3]),
        "dropout_seed": seed,
    }
    if choose([False, True]):
        keywords["sinks"] = torch.randn(12, dtype=torch.float64)
    if packed:
        cuts = [choose(range(tokens + 1)) for _ in range(choose([2, 3, 9]))]
        keywords["cu_seqlens"] = offsets = torch.tensor(sorted(cuts + choose([[], [0, tokens]])))
        for x in tensors:
            x[: offsets[0]] = x[offsets[-1] :] = torch.nan
    return tensors, keywords, choose(["zigzag", "zigzag", "contiguous"])


def check_random_cases(group, method):
    for seed in range(100 * group.size(), 100 * group.size() + (40 if method == "ring" else 15)):
        tensors, keywords, layout = random_case(seed)
        results = on_all_ranks(group, tensors, layout, method=method, **keywords)
        torch.testing.assert_close(
            results,
            on_one_device(tensors, **keywords),
            rtol=1e-11,
            atol=1e-11,
            msg=lambda message, seed=seed: f"Seed {seed}: {message}",
        )


@pytest.mark.parametrize("method", ["ring", "all_to_all"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_results_equal_one_device(run, ranks, method):
    run(ranks, check_random_cases, method)


def check_precision(group, dtype, scale):
    tensors = inputs(301, dtype=dtype)
    exact = on_one_device([x.double() for x in tensors], causal=True, scale=scale)
    alone = on_one_device(tensors, causal=True, scale=scale)
    together = on_all_ranks(group, tensors, method="ring", causal=True, scale=scale)
    for ours, single, right in zip(together, alone, exact, strict=True):
        assert ours.dtype == dtype
        assert (ours - right).norm() <= 2 * (single - right).norm()


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, None), (torch.float32, 1e4)])
def test_merging_keeps_the_precision(run, dtype, scale):
    run(4, check_precision, dtype, scale)


@pytest.mark.parametrize("packed", [False, True])
def test_the_ring_in_half_precision_with_threads_for_ranks(packed, device):
    """One GPU is enough for this."""
    tensors = [x.to(device) for x in inputs(777, packed=packed, dtype=torch.bfloat16)]
    documents = (0, 300, 310, 777) if packed else None
    offsets = documents and torch.tensor(documents, device=device)
    options = Options(causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    sharding, rule = Sharding(777, 3, "zigzag"), Rule.of(options, 777, documents)
    shards = [sharding.deal(x, -3).split(sharding.lengths(), -3) for x in tensors]
    mail = {pair: queue.Queue() for pair in itertools.permutations(range(3), 2)}

    def run_rank(rank):
        def transport(sends, receives):
            for x, peer in sends:
                mail[rank, peer].put(x)
            for x, peer in receives:
                x.copy_(mail[peer, rank].get(timeout=60))
            return []

        ring = Ring(schedule(sharding, rule, rank), options, transport)
        saved = ring.forward(*(x[rank] for x in shards[:3]))
        return saved.out, *ring.backward(saved, shards[3][rank])[:3]

    with ThreadPoolExecutor(3) as threads:
        by_rank = list(threads.map(run_rank, range(3)))
    together = [sharding.join(parts, -3) for parts in zip(*by_rank, strict=True)]
    alone = on_one_device(tensors, offsets, causal=True)
    exact = on_one_device(
        [x.cpu().double() for x in tensors], documents and offsets.cpu(), causal=True
    )
    for ours, single, right in zip(together, alone, exact, strict=True):
        assert (ours.cpu() - right).norm() <= 2 * (single.cpu() - right).norm()


def check_mesh_checkpoint_and_drawn_seed(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    tensors = inputs(50)

    def whole(*qkv, **keywords):
        shards = [shard(x, mesh) for x in qkv]
        return unshard(checkpoint(attention, *shards, mesh, use_reentrant=False, **keywords), mesh)

    torch.manual_seed(group.rank())
    out, *gradients = differentiate(whole, tensors, dropout_p=0.5)
    for gradient in gradients:
        dist.all_reduce(gradient, group=group)
    torch.manual_seed(0)
    torch.testing.assert_close([out, *gradients], on_one_device(tensors, dropout_p=0.5))


def test_a_mesh_a_checkpoint_and_a_drawn_seed(run):
    run(3, check_mesh_checkpoint_and_drawn_seed)


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(group, method):
    shards = [shard(x, group) for x in inputs(480, dtype=torch.float32)]
    with PeakBytes() as count:
        differentiate(attention, shards, group=group, causal=True, method=method)
    return count.peak


@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_memory_falls_with_the_ranks(run, method):
    two, four = (max(run(ranks, peak_bytes, method)) for ranks in (2, 4))
    assert 0 < four <= 0.6 * two


def call_wrongly(group, fault):
    q, k, v, _ = (shard(x, group) for x in inputs(24))
    last, keywords = group.rank() == group.size() - 1, {}
    if last and fault == "heads":
        q = q[:, :, :4]
    elif last and fault == "tokens":
        q, k, v = q[:, :3], k[:, :3], v[:, :3]
    elif last and fault == "own":
        k = k[..., :5]
    elif fault == "option":
        keywords = {"causal": last}
    elif fault == "offsets":
        q, k, v, keywords = q[0], k[0], v[0], {"cu_seqlens": torch.tensor([0, 25])}
    elif fault == "method":
        q, keywords = q[:, :, :4], {"method": "all_to_all"}
    attention(q, k, v, group, **keywords)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("heads", r"shape of q, but rank 0 has \[2, 'tokens', 12, 16\] and rank 2 has .* 4, 16"),
        ("tokens", r"the ranks hold \[8, 8, 3\] tokens"),
        ("own", r"5.*On rank 2"),
        ("option", "causal, but rank 0 has False and rank 2 has True"),
        ("offsets", "24 tokens, but 25"),
        ("method", "3 ranks to divide the 4 heads"),
    ],
)
def test_every_rank_gets_the_error(start, fault, message):
    for future in start(3, call_wrongly, fault):
        with pytest.raises(ValueError, match=message):
            future.result()


def call_an_unknown_method(group):
    attention(*inputs(24)[:3], group, method="rings")


def test_a_single_rank_refuses_an_unknown_method(run):
    with pytest.raises(ValueError, match=r"method must be .* but is 'rings'"):
        run(1, call_an_unknown_method)


def plan(tokens, ranks, rank, **options):
    rule = Rule.of(Options(**options), tokens, None)
    return schedule(Sharding(tokens, ranks, "zigzag"), rule, rank)


def test_causal_work_is_equal():
    def pairs(rank):
        blocks = itertools.chain(*(step.blocks for step in plan(1024, 8, rank, causal=True)))
        return sum(len(b.queries) * len(b.keys) // (2 if b.diagonal else 1) for b in blocks)

    assert {pairs(rank) for rank in range(8)} == {1024**2 // 2 // 8}


def test_a_window_borrows_only_what_it_reaches():
    steps = plan(1024, 8, 3, causal=True, window_left=10)
    assert {step.source: len(step.borrowed) for step in steps if step.borrowed} == {2: 10, 4: 10}


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "window", "method"),
    [
        (2**18, 32, 8, None, "ring"),
        (2**12, 32, 32, None, "all_to_all"),
        (2**12, 32, 32, 64, "ring"),
        (2**12, 12, 12, None, "ring"),
    ],
)
def test_the_method_follows_the_shapes(tokens, heads, key_heads, window, method):
    q, k = (torch.empty(0, count, 128, dtype=torch.bfloat16) for count in (heads, key_heads))
    rule = Rule.of(Options(causal=True, window_left=window), tokens, None)
    assert _choose("auto", q, k, Sharding(tokens, 8, "zigzag"), rule) == method


def train(group):
    from train_distributed import train

    return train(group, "cpu", tokens=97, steps=3)


def test_the_example_trains_as_on_one_device(run, request):
    run(4, add_to_path, str(request.config.rootpath / "examples"))
    (alone,) = run(1, train)
    assert alone[-1] < alone[0]
    for losses in run(3, train):
        assert losses == pytest.approx(alone, rel=1e-4)


def add_to_path(_group, folder):
    pytest.MonkeyPatch().syspath_prepend(folder)


def die_before_the_backward(group):
    q, k, v = (shard(x, group).requires_grad_() for x in inputs(64)[:3])
    out = attention(q, k, v, group, method="ring")
    if group.rank() == 1:
        os._exit(1)
    out.sum().backward()


def test_a_rank_that_dies_ends_the_others(start):
    """It comes last, as it breaks the group."""
    began = time.monotonic()
    first, second = start(2, die_before_the_backward)
    assert isinstance(second.exception(), BrokenProcessPool)
    assert type(first.exception()) in (RuntimeError, dist.DistNetworkError, dist.DistBackendError)
    assert time.monotonic() - began < TIMEOUT.total_seconds() + 10
