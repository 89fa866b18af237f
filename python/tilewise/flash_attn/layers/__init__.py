"""Mirrors of flash_attn.layers."""
