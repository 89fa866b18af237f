"""Attention on NumPy arrays, with no PyTorch, checked against the formula."""

import numpy as np

import tilewise

tokens, dim = 256, 64
q, k, v = np.random.default_rng(0).standard_normal((3, 1, tokens, 4, dim), np.float32)
out = tilewise.attention(q, k, v, causal=True)

weights = np.tril(np.exp(np.einsum("bihd,bjhd->bhij", q, k, dtype=np.float64) / np.sqrt(dim)))
expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(axis=-1, keepdims=True), v)
np.testing.assert_allclose(out, expected, atol=1e-5)
print(f"The largest error is {np.abs(out - expected).max():.1e}.")
