"""A case's tensors."""

from itertools import accumulate

import torch

from tilewise.bench.cases import Case


class Workload:
    """Random inputs as [batch, tokens, heads, dim], or [tokens, heads, dim] if ragged."""

    def __init__(self, case: Case, device: str) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def draw(tokens: int, heads: int, dim: int, spread: float = 1) -> torch.Tensor:
            rows = [sum(case.lengths)] if case.ragged else [case.batch, tokens]
            tensor = torch.empty(*rows, heads, dim, device=device, dtype=getattr(torch, case.dtype))
            return tensor.normal_(std=spread, generator=generator)

        self.case = case
        self.q = draw(case.queries, case.heads, case.dim, case.spread).requires_grad_(case.backward)
        self.k = draw(case.keys, case.key_heads, case.dim).requires_grad_(case.backward)
        self.v = draw(case.keys, case.key_heads, case.value_dim).requires_grad_(case.backward)
        self.grad_out = draw(case.queries, case.heads, case.value_dim)

        offsets = torch.tensor([0, *accumulate(case.lengths)], dtype=torch.int32, device=device)
        self.offsets = offsets if case.ragged else None
        slopes = torch.exp2(-8 * torch.arange(1, case.heads + 1, device=device) / case.heads)
        self.slopes = slopes if case.alibi else None

    @property
    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q, self.k, self.v

    def heads_first(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q.transpose(1, 2), self.k.transpose(1, 2), self.v.transpose(1, 2)

    def gradients(self, out: torch.Tensor, keep_graph: bool = True) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(out, self.inputs, self.grad_out, retain_graph=keep_graph)
