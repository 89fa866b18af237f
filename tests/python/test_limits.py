"""Size limits, running out of memory, and leaks."""

import pytest
import torch

import tilewise
from checks import check, random_qkv, run_python

# No machine has room for these calls' results, so an allocation would fail with another error.
TOO_LARGE = {
    "tokens": ((64, 2**28 + 1, 64, 512), "at most 268435456 tokens.*268435457"),
    "sequences times heads": ((2**20, 2**10, 2**11, 64), "1048576 sequences and 2048 heads"),
    "head size": ((64, 2**20, 64, 2**16), "head size.*65536"),
}
ROUTES = {
    "direct": lambda x: tilewise.attention(x, x, x),
    "autograd": lambda x: tilewise.attention(x.requires_grad_(), x, x),
    "operator": lambda x: torch.func.vjp(tilewise.attention, x, x, x),
    "masked": lambda x: tilewise.attention(x, x, x, bias=x[0, 0, 0, :1]),
    "cache": lambda x: tilewise.attention(x, x, x, qv=x),
    "numpy": lambda x: tilewise.attention(*[x.numpy()] * 3),
    "backward": lambda x: tilewise.attention_backward(*[x] * 5, x[..., 0].mT),
    "masked backward": lambda x: tilewise.attention_backward(*[x] * 6, bias=x[0, 0, 0, :1]),
    "numpy backward": lambda x: tilewise.attention_backward(*[x.numpy()] * 6),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("shape", "message"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_limit_is_named_even_if_the_results_cannot_be_allocated(route, shape, message):
    with pytest.raises(ValueError, match=message):
        ROUTES[route](torch.ones(()).expand(shape))


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy])
def test_the_limit_of_a_merge_is_named(convert):
    outs = convert(torch.ones(()).expand(2, 2**31, 2**10, 2**10))
    with pytest.raises(ValueError, match=f"no axis.*{2**31}"):
        tilewise.merge(outs, outs[..., 0])


@pytest.mark.parametrize("route", ["direct", "autograd", "numpy", "backward"])
def test_a_call_within_the_limits_runs_out_of_memory(route):
    with pytest.raises((MemoryError, RuntimeError), match="allocate"):
        ROUTES[route](torch.ones(()).expand(2**10, 2**28, 64, 512))


@pytest.mark.gpu
def test_the_next_call_works_after_a_gpu_runs_out_of_memory():
    x = torch.ones((), device="cuda", dtype=torch.bfloat16).expand(2**10, 2**20, 8, 64)
    with pytest.raises(torch.OutOfMemoryError):
        tilewise.attention(x, x, x)
    check(*random_qkv("cuda"))


@pytest.mark.gpu
def test_a_workspace_that_does_not_fit_is_an_error_that_keeps_nothing():
    """There is room for the three gradients, but not for dq in float32."""
    x = torch.ones(1, 2**20, 1, 64, device="cuda", dtype=torch.bfloat16)
    lse = torch.zeros(1, 1, 2**20, device="cuda")
    before, room = torch.cuda.memory_allocated(), torch.cuda.memory_reserved() + 3.5 * x.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert len([torch.empty_like(x) for _ in "qkv"]) == 3
        with pytest.raises(torch.OutOfMemoryError):
            tilewise.attention_backward(x, x, x, x, x, lse, window=(500, 0))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() <= before
    check(*random_qkv("cuda"))


def test_running_out_of_memory_at_any_point_is_an_error_and_the_next_call_works():
    """The room grows until the call fits. NumPy fails first, and then tilewise's own scratch."""
    run_python(
        """
        import pathlib, resource
        import numpy as np, tilewise

        x = np.random.default_rng(0).standard_normal((1, 2**16, 1, 64), np.float32).astype("f2")
        out, lse = tilewise.attention(x, x, x, window=(8, 0), return_lse=True)

        def backward():
            return tilewise.attention_backward(x, x, x, x, out, lse, window=(8, 0))

        expected, errors, results = backward(), [], None
        limits = resource.getrlimit(resource.RLIMIT_AS)
        for room in range(2**22, 2**29, 2**22):
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
            allowed = pages * resource.getpagesize() + room
            resource.setrlimit(resource.RLIMIT_AS, (allowed, limits[1]))
            try:
                results = backward()
                break
            except MemoryError as error:
                errors.append(str(error))
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
        assert any("bad_alloc" in error for error in errors), errors
        assert all((a == b).all() for a, b in zip(results, expected, strict=True))
    """,
        OMP_NUM_THREADS="2",
        MALLOC_ARENA_MAX="1",  # Other arenas have reserved their addresses beforehand.
        MALLOC_MMAP_THRESHOLD_="65536",
    )


def test_100_000_calls_leak_nothing(device):
    """One block lost by any of the kinds of call would be 160,000 bytes or more."""
    run_python(f"""
        import contextlib, ctypes, gc, sys
        import torch, tilewise

        class Heap(ctypes.Structure):  # glibc's mallinfo.
            _fields_ = [("sizes", ctypes.c_int * 10)]

        mallinfo = ctypes.CDLL(None).mallinfo
        mallinfo.restype = Heap

        def in_use():
            gc.collect()
            sizes = mallinfo().sizes
            on_host = sizes[4] + sizes[7] + 16 * sys.getallocatedblocks()  # Mapped, and the heap.
            return on_host + torch.cuda.memory_allocated()

        x = torch.randn(1, 4, 1, 8, device="{device}")
        leaf, array, mask = x.clone().requires_grad_(), x.cpu().numpy(), x.new_ones(4, 4).bool()
        step = dict(new_k=x[:, :1], new_v=x[:, :1], seqused_k=x.new_tensor([2]).int())
        caches = x.new_zeros(2, *x.shape)

        def ten_calls():
            tilewise.attention(x, x, x)
            out, lse = tilewise.attention(x, x, x, return_lse=True)
            tilewise.attention_backward(x, x, x, x, out, lse)
            tilewise.merge(out[None], lse[None])
            tilewise.attention(leaf, x, x, dropout_p=0.1).backward(x)  # Two calls.
            tilewise.attention(x, x, x, mask=mask)
            tilewise.attention(x, *caches, **step)
            tilewise.attention(array, array, array)
            with contextlib.suppress(ValueError):
                tilewise.attention(x, x[0], x)

        for _ in range(100):
            ten_calls()
        before = in_use()
        for _ in range(10_000):
            ten_calls()
        assert in_use() - before < 80_000, in_use() - before
    """)
