"""Between padded batches, [batch, tokens, ...], and packed ones, [tokens, ...]."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and `input`."""
    return index_first_axis(input, indices), input


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that either [batch, tokens] mask keeps.

    Returns them, their indices into batch * tokens, cu_seqlens, the longest length, and the
    lengths by `attention_mask` alone.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, where each row of the mask lists its sequences' lengths, then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def _pack(
    hidden_states: Tensor, kept: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    if hidden_states.shape[:2] != kept.shape:
        raise ValueError(
            f"the mask must be [batch, tokens], but it is {list(kept.shape)} and hidden_states is "
            f"{list(hidden_states.shape)}."
        )
    indices = kept.flatten().nonzero().flatten()
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
