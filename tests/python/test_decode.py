"""The GPU's decode kernels: their splits, and their overlap with other kernels."""

import pytest
import torch

import tilewise
from checks import assert_same_bits, randn
from serving import Step

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.mark.parametrize("latent", ["", "whole"])
def test_one_sequence_over_every_multiprocessor(latent):
    Step((9000,), heads=8, key_heads=1, latent=latent, sinks=True).check("cuda", BF16)


@pytest.mark.parametrize("cached", [(0, 1, 23, 50) * 40, (3000, 100)])
def test_few_keys_in_sight(cached):
    """A thread block takes a whole piece, and here there are more than the GPU holds at once."""
    Step(cached, key_heads=8, options={"window": (127, 0)}, sinks=True).check("cuda", BF16)


def test_lengths_written_by_a_kernel_that_overlaps_the_call():
    q, caches = randn(4, 1, 8, 64, device="cuda"), randn(2, 4, 3000, 2, 64, device="cuda")
    wanted = torch.tensor([3000, 5, 1500, 700], dtype=torch.int32, device="cuda")
    expected = tilewise.attention(q, *caches, seqused_k=wanted)

    # An append with no queries is a copy that lets the next kernel start early.
    new, copy = torch.zeros(2, 2, 1, 1 << 16, 1, 64, dtype=BF16, device="cuda")
    new.view(torch.int32).flatten()[-4:] = wanted
    lengths = copy.view(torch.int32).flatten()[-4:]
    step = {"new_k": new[0], "new_v": new[1], "seqused_k": torch.zeros_like(wanted[:1])}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tilewise.attention(q[:1, :0], *copy, **step)
        out = tilewise.attention(q, *caches, seqused_k=lengths)
    for stale in (0, 100, -1):
        lengths.fill_(stale)
        graph.replay()
        assert_same_bits(out, expected)
    tilewise.check_device_errors()


def test_split_calls_on_several_streams():
    q, caches = randn(3, 1, 1, 8, 64, device="cuda"), randn(2, 1, 20000, 2, 64, device="cuda")
    expected = [tilewise.attention(query, *caches) for query in q]
    streams, outs = [torch.cuda.Stream() for _ in q], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for query, stream in zip(q, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            outs.append([tilewise.attention(query, *caches) for _ in range(20)])
    torch.cuda.synchronize()
    for repeats, out in zip(outs, expected, strict=True):
        assert_same_bits(repeats, [out] * len(repeats))


@pytest.mark.parametrize("page", [16, 256])  # Few keys have a kernel of their own.
def test_a_bad_length_is_named_without_an_append(page):
    q, caches = randn(2, 1, 8, 64, device="cuda"), randn(2, 2, 2 * page, 2, 64, device="cuda")
    tilewise.attention(q, *caches, seqused_k=torch.tensor([5, -1], dtype=torch.int32).cuda())
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="the length -1"):
        tilewise.check_device_errors()


@pytest.mark.parametrize("page", [16, 256])
def test_a_bad_page_is_named_without_an_append(page):
    q, caches = randn(2, 1, 8, 64, device="cuda"), randn(2, 4, page, 2, 64, device="cuda")
    table = torch.tensor([[0, 1], [2, 1 << 30]], dtype=torch.int32, device="cuda")
    tilewise.attention(q, *caches, page_table=table)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"sequence 1 page {1 << 30}"):
        tilewise.check_device_errors()
