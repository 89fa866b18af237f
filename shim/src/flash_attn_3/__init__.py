"""This is tilewise under another name, and not FlashAttention-3's own package."""

import sys

from tilewise import flash_attn_interface

sys.modules[f"{__name__}.flash_attn_interface"] = flash_attn_interface
