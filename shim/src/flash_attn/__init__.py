"""This is tilewise.flash_attn under another name, and not FlashAttention's own package."""

import importlib
import pkgutil
import sys

import tilewise.flash_attn
from tilewise.flash_attn import *  # noqa: F403

__version__ = "2.8.3+tilewise"


def _alias_submodules() -> None:
    for found in pkgutil.walk_packages(tilewise.flash_attn.__path__, "tilewise.flash_attn."):
        name = found.name.removeprefix("tilewise.flash_attn.")
        sys.modules[f"{__name__}.{name}"] = module = importlib.import_module(found.name)
        if "." not in name:
            globals()[name] = module


_alias_submodules()
