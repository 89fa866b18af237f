"""NumPy, JAX and CuPy."""

import numpy as np
import pytest
import torch

import checks
import tilewise
from cases import Case


def jax_on(platform, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {platform} back end")
    return lambda x: jax.device_put(x, device)


@pytest.fixture(
    params=[
        "numpy",
        "jax-cpu",
        pytest.param("jax-gpu", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ]
)
def library(request, monkeypatch):
    """The PyTorch device that matches, and a function from NumPy arrays to the library's."""
    name = request.param
    if name.startswith("jax"):
        return "cpu" if name == "jax-cpu" else "cuda", jax_on(name[4:], monkeypatch)
    return "cpu" if name == "numpy" else "cuda", pytest.importorskip(name).asarray


def test_arrays_give_what_tensors_give(library):
    device, convert = library
    case = Case(150, 170, 3, query_layout="packed", key_layout="lengths", sinks=True, seed=1)
    (*tensors, _), arrays = case.build(device, torch.float16)
    settings = {"causal": True, "dropout_p": 0.2, "dropout_seed": 11}
    out, lse = checks.native(*tensors[:3], **arrays, **settings)
    gradients = tilewise.attention_backward(
        tensors[3], *tensors[:3], out, lse, **arrays, **settings
    )
    expected = [x.cpu().numpy() for x in (out, lse, *gradients)]

    q, k, v, grad_out = (convert(x.cpu().numpy()) for x in tensors)
    options = settings | {name: convert(x.cpu().numpy()) for name, x in arrays.items()}
    out, lse = checks.native(q, k, v, **options)
    results = out, lse, *tilewise.attention_backward(grad_out, q, k, v, out, lse, **options)
    for result, wanted in zip(results, expected, strict=True):
        assert type(result) is type(q)
        on_host = result.get() if hasattr(result, "get") else np.asarray(result)
        np.testing.assert_array_equal(on_host, wanted, strict=True)


@pytest.mark.gpu
def test_cupy_work_is_queued_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    x = checks.randn(2, 100, 4, 64, device="cuda", dtype=torch.float16)
    expected = tilewise.attention(x, x, x).cpu().numpy()
    late, stream = torch.zeros_like(x), cupy.cuda.Stream(non_blocking=True)
    array = cupy.from_dlpack(late)
    torch.cuda.synchronize()
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(10**8)
        late.copy_(x)
        actual = tilewise.attention(array, array, array).get()
    np.testing.assert_array_equal(actual, expected)


def test_numpy_needs_no_pytorch():
    checks.run_python("""
        import sys
        sys.modules["torch"] = None
        import numpy as np, tilewise
        q, k, v = np.random.default_rng(0).standard_normal((3, 2, 50, 4, 16))
        weights = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / 4)
        expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
        np.testing.assert_allclose(tilewise.attention(q, k, v), expected, atol=1e-13)
    """)


X = np.random.default_rng(0).standard_normal((2, 30, 4, 16), np.float32)


@pytest.mark.parametrize(
    "view", [X[::-1, ::-1, :, ::-1], np.asfortranarray(X), np.broadcast_to(X[:1], X.shape)]
)
def test_reversed_transposed_and_read_only_arrays(view):
    copy = np.ascontiguousarray(view)
    np.testing.assert_array_equal(
        tilewise.attention(view, view, view), tilewise.attention(copy, copy, copy)
    )


def test_numpy_scalars_are_numbers():
    actual = tilewise.attention(X, X, X, scale=np.float32(0.5), chunk=np.int64(8), causal=np.True_)
    np.testing.assert_array_equal(
        actual, tilewise.attention(X, X, X, scale=0.5, chunk=8, causal=True)
    )


def test_dropout_with_no_seed_differs_between_calls():
    assert not np.array_equal(*(tilewise.attention(X, X, X, dropout_p=0.5) for _ in range(2)))


@pytest.mark.parametrize("dtype", [">f4", np.uint8, np.complex64, object])
def test_an_unreadable_type_is_named(dtype):
    with pytest.raises(TypeError, match=r"\bk\b"):
        tilewise.attention(X, X.astype(dtype), X)
