"""FlashAttention-2's S_dmask: the weights, negative where dropped, for tests of dropout."""

import torch
from torch import Tensor

from tilewise._options import Options
from tilewise.flash_attn._shared import locate_rows, round_up
from tilewise.torch._routing import attend

_COLUMNS = 128  # Recovered by one call.


@torch.no_grad()
def signed_weights(q: Tensor, k: Tensor, options: Options, longest: tuple[int, int]) -> Tensor:
    """[batch, heads, queries, keys], with both counts rounded up.

    The weights are never stored, so they are read a block of keys at a time, as the output for
    values that are columns of the identity matrix.
    """
    queries, keys = (round_up(max(int(count), 1)) for count in longest)
    if options.cu_seqlens_k is None:
        key_index = torch.arange(k.shape[-3], device=k.device)
    else:
        key_index = locate_rows(options.cu_seqlens_k, k.shape[-3])[1]

    def block(first: int) -> Tensor:
        identity = key_index[:, None, None] == torch.arange(
            first, first + _COLUMNS, device=k.device
        )
        v = identity.to(k.dtype).expand(*k.shape[:-1], _COLUMNS)
        weights = attend(q, k, v, options._replace(dropout_p=0.0, dropout_seed=None), False)[0]
        return torch.where(attend(q, k, v, options, False)[0] == 0, -weights, weights)

    rows = torch.cat([block(first) for first in range(0, keys, _COLUMNS)], dim=-1)
    if options.cu_seqlens_q is None:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, 0, 0, queries - q.shape[1]))
        return rows.transpose(1, 2).contiguous()
    sequence, index, used = locate_rows(options.cu_seqlens_q, q.shape[0])
    dense = rows.new_zeros(len(options.cu_seqlens_q) - 1, queries + 1, *rows.shape[1:])
    dense[sequence, torch.where(used, index.clamp(max=queries), queries)] = rows
    return dense[:, :queries].transpose(1, 2).contiguous()
