"""This is tilewise.flash_attn_interface under another name, and not FlashAttention-3's module."""

import sys

import tilewise.flash_attn_interface

sys.modules[__name__] = tilewise.flash_attn_interface
