"""Attention over one sequence that is split among the ranks of a torch.distributed group."""

from tilewise.distributed._attention import attention
from tilewise.distributed._sharding import shard, unshard

__all__ = ["attention", "shard", "unshard"]
