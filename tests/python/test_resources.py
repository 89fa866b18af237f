"""Processes, threads, streams, memory and compilation."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import checks
import tilewise
from checks import assert_same_bits, random_qkv, run_python


def test_importing_starts_nothing():
    run_python("""
        import os, pathlib, sys
        import tilewise
        assert "torch" not in sys.modules
        assert len(os.listdir("/proc/self/task")) == 1
        assert "libcuda" not in pathlib.Path("/proc/self/maps").read_text()
    """)


def test_a_forked_child_can_call():
    run_python("""
        import os, signal
        import numpy as np, tilewise
        x = np.random.default_rng(0).standard_normal((4, 300, 4, 64), np.float32)
        expected = tilewise.attention(x, x, x)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if (tilewise.attention(x, x, x) == expected).all() else 1)
        assert os.wait()[1] == 0
    """)


def test_a_forked_child_can_be_the_first_to_import():
    """Another library has used OpenMP, so the child inherits a pool whose threads are gone."""
    run_python(
        """
        import ctypes, os, signal
        import numpy as np
        idle = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(idle, None, 2, 0)
        if os.fork() == 0:
            signal.alarm(60)
            import tilewise
            x = np.ones((4, 300, 4, 64), np.float32)
            os._exit(0 if np.allclose(tilewise.attention(x, x, x), 1) else 1)
        assert os.wait()[1] == 0
    """,
        OMP_NUM_THREADS="2",
    )


def test_a_user_who_may_write_nothing_can_call(device):
    """Root becomes nobody, to whom the package is read-only too."""
    run_python(
        f"""
        import os, torch, tilewise
        x = torch.ones(1, 300, 2, 64, dtype=torch.bfloat16, device="{device}")
        tilewise.attention(*[x.cpu()] * 3)  # Nobody may be unable to import.
        if os.getuid() == 0:
            os.setuid(65534)
        assert not os.access(os.environ["HOME"], os.W_OK)
        assert tilewise.attention(x, x, x).equal(x)
    """,
        HOME="/usr",
        XDG_CACHE_HOME="",
        TILEWISE_CACHE_DIR="",
    )


def test_a_call_runs_where_no_thread_can_start():
    """There is no room for a thread's stack."""
    run_python(
        """
        import os, pathlib, resource
        import numpy as np, tilewise

        x = np.random.default_rng(0).standard_normal((1, 300, 4, 64), np.float32)
        tilewise.attention(*[x[:, :1]] * 3)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**20, limits[1]))
        alone = tilewise.attention(x, x, x)
        threads = len(os.listdir("/proc/self/task"))
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert (tilewise.attention(x, x, x) == alone).all()
        assert len(os.listdir("/proc/self/task")) >= threads + 3
    """,
        OMP_NUM_THREADS="4",
    )


def test_cpu_memory_is_linear_in_length():
    run_python(
        """
        import resource
        import numpy as np, tilewise

        def peak_bytes():
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        x = np.ones((1, 2**18, 1, 16), np.float32)
        before = peak_bytes()
        out, lse = tilewise.attention(x, x, x, window=(64, 0), return_lse=True)
        tilewise.attention_backward(x, x, x, x, out, lse, window=(64, 0))
        assert peak_bytes() - before < 8 * x.nbytes, (peak_bytes() - before) / x.nbytes
    """,
        OMP_NUM_THREADS="2",
    )


def test_a_cpu_call_lets_other_threads_run():
    x = torch.ones(1, 2048, 4, 64).numpy()
    seen, calling = [], threading.Event()
    observer = threading.Thread(target=lambda: seen.append(calling.wait() and calling.is_set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The observer can then run only if the call gives up the lock.
    try:
        observer.start()
        calling.set()
        for _ in range(20):
            if not seen:
                tilewise.attention(x, x, x)
        calling.clear()
    finally:
        sys.setswitchinterval(interval)
    observer.join()
    assert seen == [True]


def test_calls_from_several_threads(device):
    problems = [random_qkv(device, shape=(2, 100 + 50 * i, 4, 64)) for i in range(4)]

    def train(qkv):
        return [checks.differentiate(checks.native, *qkv, qkv[0], causal=True) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(train, problems))
    assert_same_bits(concurrent, [train(qkv) for qkv in problems])


def test_calls_keep_no_references():
    q, k, v = (x.requires_grad_() for x in random_qkv(shape=(1, 4, 1, 8)))
    before = sys.getrefcount(q)
    for _ in range(10):
        tilewise.attention(q, k, v, return_lse=True)
    assert sys.getrefcount(q) == before


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2**14, 2**17, 2**20])
def test_gpu_memory_is_one_float32_dq_and_row_statistics(tokens):
    q, k, v, grad_out = torch.randn(4, 1, tokens, 1, 64, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = checks.differentiate(tilewise.attention, q, k, v, grad_out, window=(500, 0))
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - 4 * q.nbytes
    assert extra <= tokens * 4 * (64 + 8) + 2**20, f"{extra / tokens:.0f} bytes a token"

    # The last 500 rows' results depend only on the last 1000 tokens.
    tail = checks.check(*(x[:, -1000:] for x in (q, k, v, grad_out)), window=(500, 0))
    for name, result in results.items():
        torch.testing.assert_close(result[:, -500:], tail[name][:, -500:], rtol=0.02, atol=0.004)


@pytest.mark.gpu
@pytest.mark.parametrize(("causal", "packs"), [(True, "step % 2"), (False, True), (False, False)])
def test_varying_lengths_compile_at_most_six_kernels(tmp_path, causal, packs):
    run_python(
        f"""
        import random, torch, tilewise
        random.seed(0)
        for step in range(200):
            lengths = torch.randint(1, random.choice([30, 500, 4000]), [random.randint(1, 12)])
            offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().cuda()
            packed = dict(cu_seqlens_q=offsets, cu_seqlens_k=offsets) if {packs} else {{}}
            rows = [int(lengths.sum())] if packed else [len(lengths), int(lengths.max())]
            x = torch.randn(*rows, 8, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            tilewise.attention(x, x, x, causal={causal}, **packed).backward(x.detach())
            assert x.grad.isfinite().all()
    """,
        TILEWISE_CACHE_DIR=str(tmp_path),
    )
    kernels = [path.name for path in tmp_path.rglob("*") if path.is_file()]
    assert 0 < len(kernels) <= 6, kernels


@pytest.mark.gpu
def test_work_is_queued_on_the_current_stream():
    q, k, v = random_qkv("cuda")
    expected = checks.differentiate(checks.native, q, k, v, q)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = checks.differentiate(checks.native, late.copy_(q), k, v, late)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.gpu
def test_two_streams_at_once():
    problems = [random_qkv("cuda", shape=(4, 1500, 8, 128)) for _ in range(2)]
    expected = [checks.differentiate(checks.native, *qkv, qkv[0], causal=True) for qkv in problems]
    streams, results = [torch.cuda.Stream() for _ in problems], []
    torch.cuda.synchronize()
    for _ in range(5):
        for stream, qkv in zip(streams, problems, strict=True):
            with torch.cuda.stream(stream):
                results.append(checks.differentiate(checks.native, *qkv, qkv[0], causal=True))
    torch.cuda.synchronize()
    assert_same_bits(results, 5 * expected)


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    """Nothing else uses this type and head size, so its kernels load during the capture."""
    q, k, v = random_qkv("cuda", torch.float16, (900, 4, 48))
    offsets = torch.tensor([0, 300, 600, 900], device="cuda")

    def train():
        packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        return checks.differentiate(checks.native, q, k, v, q, causal=True, **packed)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = train()
    for new_offsets in ([0, 300, 600, 900], [0, 0, 850, 851], [5, 6, 200, 700]):
        offsets.copy_(torch.tensor(new_offsets))
        graph.replay()
        assert_same_bits(results, train())


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators_serve_calls_and_graphs(allocator):
    run_python(
        """
        import torch, tilewise
        x = torch.randn(2, 100, 4, 64, device="cuda", dtype=torch.bfloat16)

        def gradients():
            out, lse = tilewise.attention(x, x, x, return_lse=True)
            return tilewise.attention_backward(x, x, x, x, out, lse)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = gradients()
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, results, gradients()))
    """,
        PYTORCH_CUDA_ALLOC_CONF=allocator,
    )


@pytest.mark.gpu
def test_tensors_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    checks.check(*random_qkv("cuda:1"))
    assert torch.cuda.current_device() == 0
