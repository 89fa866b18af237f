"""Mirrors of flash_attn.ops.triton. They do not need Triton."""
