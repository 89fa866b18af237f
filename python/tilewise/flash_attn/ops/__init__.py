"""Mirrors of flash_attn.ops."""
