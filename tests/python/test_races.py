"""Each family of GPU kernels, beside other work."""

import pytest
import torch

import families
import tilewise
from checks import assert_same_bits, run_python

pytestmark = pytest.mark.gpu


def keep_busy(tokens, spare):
    """Starts a forward that holds all but so many multiprocessors, and gives its stream."""
    x = torch.ones(1, tokens, 8, 128, device="cuda", dtype=torch.bfloat16)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        tilewise.attention(x, x, x, spare_multiprocessors=spare)
    x.record_stream(stream)
    return stream


@pytest.mark.parametrize("family", families.FAMILIES)
def test_10_000_repeats_beside_a_busy_stream_give_the_same_bits(family):
    if family not in families.available():
        pytest.skip("needs Hopper's kernels")
    call = families.FAMILIES[family](600)
    expected = [x.clone() for x in call()]
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            for result, first in zip(call(), expected, strict=True):
                differs |= (result != first).any()
    busy, noise = torch.cuda.Stream(), families.randn(4096, 4096)
    torch.cuda.synchronize()
    for _ in range(500):
        graph.replay()
        with torch.cuda.stream(busy):
            noise @ noise
        busy.wait_stream(torch.cuda.current_stream())  # Keeps it beside the next replay.
    assert not differs


@pytest.mark.parametrize("dim", [128, 256])
def test_a_call_reads_nothing_stale_from_the_workspace_of_the_last(dim):
    """All their kernels overlap, and some read an earlier one's results without waiting for it."""

    def batch(*offsets):
        sides = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), families.indices(offsets))
        return families.training(900, dim, (900,), causal=True, **sides)

    earlier, later = batch(0, 3, 3, 600, 900), batch(0, 500, 700, 701, 850)
    earlier()
    torch.cuda.synchronize()
    expected = [x.cpu() for x in later()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        earlier()
        results = later()
    for _ in range(20):
        graph.replay()
        assert_same_bits([x.cpu() for x in results], expected)


def test_calls_end_while_all_but_two_multiprocessors_are_taken():
    calls = [families.FAMILIES[name](families.SHORT) for name in families.available()]
    expected = [[x.clone() for x in call()] for call in calls]
    busy = keep_busy(2**18, spare=2)
    results = [[x.cpu() for x in call()] for call in calls]
    assert not busy.query(), "the calls waited for the other stream's multiprocessors"
    assert_same_bits(results, [[x.cpu() for x in group] for group in expected])


def test_eight_forked_children_compile_into_one_cold_cache(tmp_path):
    run_python(
        """
        import os, torch, tilewise.torch
        children = []
        for _ in range(8):
            children.append(os.fork())
            if children[-1] == 0:
                x = torch.ones(1, 300, 2, 64, dtype=torch.bfloat16).cuda()
                os._exit(0 if tilewise.attention(x, x, x).equal(x) else 1)
        assert not any(os.waitpid(child, 0)[1] for child in children)
    """,
        TILEWISE_CACHE_DIR=str(tmp_path),
    )
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".kernel"}
