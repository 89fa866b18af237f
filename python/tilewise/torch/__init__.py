"""Mirrors of PyTorch's attention functions."""

from tilewise.torch._flex import flex_attention
from tilewise.torch._override import override_sdpa
from tilewise.torch._sdpa import scaled_dot_product_attention

__all__ = ["flex_attention", "override_sdpa", "scaled_dot_product_attention"]
