"""Compile a model's GPU kernels into the cache, so that its first step does not wait."""

import argparse
import importlib.util
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tilewise

# As (queries, keys, causal). Few keys have narrower kernels, few tiles have kernels that cut them,
# and few queries have their own.
_SHAPES = (
    *((512, 512, True), (200, 200, False), (512, 64, False), (512, 96, False), (32, 8192, True)),
    *((1, 128, True), (1, 512, True), *((queries, 8192, True) for queries in (1, 2, 4, 8, 16))),
)


@dataclass(frozen=True)
class Layer:
    """What decides which kernels an attention layer needs."""

    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    softcap: bool = False
    dropout: bool = False
    alibi: bool = False
    bias: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a Transformers model's name or folder")
    source.add_argument("--head-dim", type=int, help="or describe one layer, with these options")
    parser.add_argument("--value-dim", type=int, help="default: the head size")
    parser.add_argument("--heads", type=int, help="default: 8")
    parser.add_argument("--key-heads", type=int, help="default: the number of heads")
    for feature in ("softcap", "dropout", "alibi", "bias"):
        parser.add_argument(f"--{feature}", action="store_true")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--inference", action="store_true", help="leave out backward and dropout")


def run(options: argparse.Namespace) -> int:
    for package in ("torch", *(["transformers"] if options.model else [])):
        if importlib.util.find_spec(package) is None:
            options.refuse(f"this needs {package}: pip install {package}")
    import torch

    try:
        layers = _chosen_layers(options)
        if not torch.cuda.is_available():
            options.refuse("PyTorch finds no GPU, and the CPU's kernels need no compiling")
        for layer in layers:
            began = time.perf_counter()
            exercise(layer, getattr(torch, options.dtype), "cuda", not options.inference)
            torch.cuda.synchronize()
            print(f"{layer}: ready in {time.perf_counter() - began:.1f} s")
    except (OSError, ValueError, NotImplementedError) as error:
        options.refuse(str(error))
    return 0


def _chosen_layers(options: argparse.Namespace) -> list[Layer]:
    features = (options.softcap, options.dropout, options.alibi, options.bias)
    sizes = (options.heads, options.key_heads, options.head_dim, options.value_dim)
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError("head counts and sizes must be positive")
    if options.model is None:
        heads, dim = options.heads or 8, options.head_dim
        return [Layer(heads, options.key_heads or heads, dim, options.value_dim or dim, *features)]
    if any(features) or any(sizes):
        raise ValueError("give a model or describe a layer, but not both")
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(options.model, trust_remote_code=False)
    if layers := list(dict.fromkeys(layers_of(config))):
        return layers
    raise ValueError(f"found no attention heads in {options.model}; describe them with --head-dim")


def layers_of(config: Any) -> Iterator[Layer]:
    """Those of a Transformers configuration and of its parts, such as a vision tower."""

    def read(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    heads, width = read("num_attention_heads", "num_heads"), read("hidden_size")
    if isinstance(heads, int) and isinstance(width, int):
        dim = read("qk_head_dim", "head_dim", "d_kv") or width // heads
        yield Layer(
            heads,
            read("num_key_value_heads") or heads,
            dim,
            read("v_head_dim") or dim,
            softcap=bool(read("attn_logit_softcapping")),
            dropout=bool(
                read(
                    "attention_dropout",
                    "attention_probs_dropout_prob",
                    "attn_pdrop",
                    "dropout_rate",
                )
            ),
            bias=bool(read("relative_attention_num_buckets")),
        )
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from layers_of(part)


def exercise(layer: Layer, dtype: Any, device: str, training: bool) -> None:
    """Make one small call of each kind that the layer can meet."""
    import torch

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)

    common: dict[str, Any] = {"softcap": 30.0 * layer.softcap}
    if layer.alibi:
        common["alibi_slopes"] = torch.ones(layer.heads, device=device)
    for queries, keys, causal in _SHAPES:
        common["causal"] = causal
        q = zeros(2, queries, layer.heads, layer.head_dim)
        k, v = (zeros(2, keys, layer.key_heads, dim) for dim in (layer.head_dim, layer.value_dim))
        lengths = torch.full((2,), keys, device=device)
        mask = torch.ones(2, 1, 1, keys, dtype=torch.bool, device=device)
        kinds: list[dict[str, Any]] = [{}, {"seqused_k": lengths}, {"mask": mask}]
        if layer.bias:
            bias = zeros(1, queries, keys, layer.heads).movedim(-1, 1)  # As T5 lays it out.
            kinds += [{"bias": bias}, {"bias": bias, "mask": mask}]
        with torch.no_grad():
            for kind in (*kinds, {"seqused_k": lengths, "left_padding": lengths // 2}):
                tilewise.attention(q, k, v, **common, **kind)
        for kind in kinds if training and queries > 16 else ():
            out = tilewise.attention(q, k, v, dropout_p=0.1 * layer.dropout, **common, **kind)
            out.backward(torch.zeros_like(out))
