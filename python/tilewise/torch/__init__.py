"""Mirrors of PyTorch's attention functions."""

from tilewise.torch._sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
