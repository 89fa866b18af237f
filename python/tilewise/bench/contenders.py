"""The implementations that are measured.

Each turns a workload into a call that returns the output in q's layout, or raises `UnfitError`.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tilewise.flash_attn
import tilewise.flash_attn_interface
import tilewise.torch
from tilewise.bench.memory import free_bytes
from tilewise.bench.timing import Scope
from tilewise.bench.workload import Workload

Forward = Callable[[], torch.Tensor]
Contender = Callable[[Workload], Forward]

OURS = "tilewise"
PLAIN = "plain"


class UnfitError(Exception):
    """The contender is not installed, or lacks a feature of the case."""


@dataclass(frozen=True)
class HeadsFirst:
    """The forward of an interface that has heads before tokens.

    Only `call` is timed: the transposes and the choice of a back end are no part of its work.
    """

    call: Forward
    inputs: Sequence[torch.Tensor]
    scope: Scope = contextlib.nullcontext

    def __call__(self) -> torch.Tensor:
        with self.scope():
            return self.call().transpose(1, 2)


def _unfit_if(*reasons: object) -> None:
    if any(reasons):
        raise UnfitError


def ours(work: Workload) -> Forward:
    case = work.case
    if work.mask is not None or case.interface == "sdpa":
        return _sdpa_call(tilewise.torch.scaled_dot_product_attention, work)
    if case.pattern:
        return _flex_call(tilewise.torch.flex_attention, work)
    if case.interface == "flash_attn":
        return _flash_call(tilewise.flash_attn, "block_table", work, **_second_generation(work))
    if case.interface == "flash_attn_interface":
        return _flash_call(tilewise.flash_attn_interface, "page_table", work)
    cache: Any = {"seqused_k": work.lengths, "page_table": work.page_table} if case.cached else {}
    return partial(
        tilewise.attention,
        *work.inputs,
        causal=case.causal,
        window=(case.window - 1, 0) if case.window else None,
        softcap=case.softcap,
        dropout_p=case.dropout,
        alibi_slopes=work.slopes,
        cu_seqlens_q=work.offsets,
        cu_seqlens_k=work.offsets,
        precision=case.precision,
        **cache,
    )


def plain(work: Workload) -> Forward:
    """The textbook formula, which writes the whole matrix. Packed sequences are padded first."""
    case, device = work.case, work.q.device
    matrix_bytes = case.batch * case.heads * case.queries * case.keys * work.q.element_size()
    repeated_bytes = case.batch * case.heads * case.keys * case.dim * work.q.element_size()
    _unfit_if(case.deterministic, case.page, case.float8_cache, case.float8)
    _unfit_if(7 * matrix_bytes + 4 * repeated_bytes > free_bytes(device.type))

    keys = torch.arange(case.keys, device=device)
    distance = torch.arange(case.keys - case.queries, case.keys, device=device)[:, None] - keys
    used = keys < torch.tensor(case.lengths, device=device)[:, None]
    used_rows = used.nonzero(as_tuple=True)
    bias = None
    if case.causal:
        hidden = (distance < 0) | (distance >= (case.window or case.keys))
        bias = torch.where(hidden, -torch.inf, 0).to(work.q.dtype)
    if case.ragged:
        padding = torch.where(used, 0, -torch.inf).to(work.q.dtype)[:, None, None]
        bias = padding if bias is None else bias + padding
    if case.pattern == "bias":
        bias = work.mask
    elif case.pattern in ("prefix", "blocks") and (visible := work.mask_mod()):
        bias = torch.where(visible(0, 0, keys[:, None], keys), 0, -torch.inf).to(work.q.dtype)
    if work.slopes is not None:
        slanted = (-work.slopes[:, None, None] * distance.abs()).to(work.q.dtype)
        bias = slanted if bias is None else bias + slanted

    def by_query_head(rows: torch.Tensor) -> torch.Tensor:
        if case.packed:
            rows = rows.new_zeros(*used.shape, *rows.shape[1:]).index_put(used_rows, rows)
        rows = rows.transpose(1, 2)
        group = case.heads // rows.shape[1]
        return rows if group == 1 else rows.repeat_interleave(group, dim=1)

    def forward() -> torch.Tensor:
        q, k, v = map(by_query_head, work.inputs)
        scores = (q * case.dim**-0.5) @ k.mT
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        if bias is not None:
            scores += bias
        out = (functional.dropout(scores.softmax(dim=-1), case.dropout) @ v).transpose(1, 2)
        return out[used_rows] if case.packed else out

    return forward


def sdpa(backend: SDPBackend | None, work: Workload) -> Forward:
    """PyTorch's scaled_dot_product_attention on one back end, or on that of its own choice."""
    case = work.case
    _unfit_if(case.packed, case.window, case.softcap, case.alibi, case.deterministic)
    _unfit_if(case.page, case.float8_cache, case.float8, case.pattern and work.mask is None)
    _unfit_if(case.grouped and backend == SDPBackend.EFFICIENT_ATTENTION)
    _unfit_if(case.shifted and backend == SDPBackend.CUDNN_ATTENTION)
    forward = _sdpa_call(functional.scaled_dot_product_attention, work)
    return forward if backend is None else replace(forward, scope=partial(sdpa_kernel, backend))


def _sdpa_call(attend: Callable[..., torch.Tensor], work: Workload) -> HeadsFirst:
    case, inputs = work.case, work.heads_first()
    options = {
        "attn_mask": causal_lower_right(case.queries, case.keys) if case.shifted else work.mask,
        "dropout_p": case.dropout,
        "is_causal": case.causal and case.queries == case.keys,
        "enable_gqa": case.grouped,
    }
    return HeadsFirst(partial(attend, *inputs, **options), inputs)


def pytorch_flash(work: Workload) -> Forward:
    """The FlashAttention-2 kernels inside PyTorch."""
    case = work.case
    _unfit_if(case.softcap, case.alibi, case.dim != case.value_dim)
    _unfit_if(case.page, case.float8_cache, case.float8, case.pattern)
    window = {"window_size_left": case.window - 1, "window_size_right": 0} if case.window else {}
    sequences = (work.offsets, work.offsets, case.queries, case.keys)
    return lambda: torch.ops.aten._flash_attention_forward(
        *work.inputs, *sequences, case.dropout, case.causal, False, **window
    )[0]


def flex(work: Workload) -> Forward:
    """Compiled FlexAttention, for the features that PyTorch's fixed kernels lack."""
    from torch.nn.attention.flex_attention import flex_attention

    case = work.case
    _unfit_if(not (case.window or case.softcap or case.alibi or case.pattern), case.packed)
    torch.compiler.reset()
    return _flex_call(torch.compile(flex_attention, dynamic=False), work)


def _flex_call(attend: Callable[..., Any], work: Workload) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask

    case, slopes, cap, visible = work.case, work.slopes, work.case.softcap, work.mask_mod()
    bias = work.mask if case.pattern == "bias" else None

    def adjust(score: Any, _batch: Any, head: Any, query: Any, key: Any) -> Any:
        score = cap * torch.tanh(score / cap) if cap else score
        score = score if bias is None else score + bias[0, head, query, key]
        return score if slopes is None else score + slopes[head] * (key - query)

    sizes = (case.batch if case.ragged else None, None, case.queries, case.keys)
    blocks = visible and create_block_mask(visible, *sizes, work.q.device)
    score_mod = adjust if cap or case.alibi or bias is not None else None
    options = {"score_mod": score_mod, "block_mask": blocks, "enable_gqa": case.grouped}
    inputs = work.heads_first()
    return HeadsFirst(partial(attend, *inputs, **options), inputs)


def _flash_package(name: str, table: str, work: Workload, **options: object) -> Forward:
    case = work.case
    _unfit_if(importlib.util.find_spec(name) is None, case.pattern, case.float8_cache, case.latent)
    package = importlib.import_module(name)
    _unfit_if(package.flash_attn_func.__module__.startswith("tilewise."))  # Our own shim.
    return _flash_call(package, table, work, **options)


def _flash_call(package: Any, table: str, work: Workload, **options: object) -> Forward:
    case = work.case
    options |= {
        "causal": case.causal,
        "window_size": (case.window - 1, 0) if case.window else (-1, -1),
        "softcap": case.softcap,
    }
    if case.cached:
        options.pop("dropout_p", None)
        options |= {"cache_seqlens": work.lengths, table: work.page_table}
        return partial(package.flash_attn_with_kvcache, *work.inputs, **options)
    options["deterministic"] = case.deterministic
    if not case.packed:
        return partial(package.flash_attn_func, *work.inputs, **options)
    sequences = (work.offsets, work.offsets, max(case.lengths), max(case.lengths))
    return partial(package.flash_attn_varlen_func, *work.inputs, *sequences, **options)


def _second_generation(work: Workload) -> dict[str, object]:
    """The options that FlashAttention-2 has, and FlashAttention-3 lacks."""
    return {"dropout_p": work.case.dropout, "alibi_slopes": work.slopes}


def flash_attn_2(work: Workload) -> Forward:
    _unfit_if(work.case.dim != work.case.value_dim, work.case.page % 256, work.case.float8)
    return _flash_package("flash_attn", "block_table", work, **_second_generation(work))


def flash_attn_3(work: Workload) -> Forward:
    _unfit_if(work.case.dropout, work.case.alibi)
    return _flash_package("flash_attn_interface", "page_table", work)


PEERS: dict[str, dict[str, Contender]] = {
    "cuda": {
        "cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "efficient": partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
        "fa2": pytorch_flash,
        "flash-attn": flash_attn_2,
        "fa3": flash_attn_3,
        "flex": flex,
        PLAIN: plain,
    },
    "cpu": {"pytorch": partial(sdpa, None), PLAIN: plain},
}


def select(device: str, names: Sequence[str] | None) -> dict[str, Contender]:
    """tilewise first, then the named peers or all of them."""
    peers = PEERS[device]
    for name in names or ():
        if name not in peers:
            raise LookupError(f"the {device} peers are {', '.join(peers)}; {name!r} is not one")
    return {OURS: ours} | {name: peers[name] for name in names or peers}
