"""Seeded inputs, with NaN everywhere that must not be read."""

import dataclasses
import math
import random

import torch

import checks
import reference

LAYOUTS = ("dense", "lengths", "packed", "packed with lengths")
STRIDES = ("contiguous", "heads first", "sliced", "misaligned", "strided dim")


@dataclasses.dataclass(frozen=True)
class Case:
    """Unless the layout is dense, `queries` and `keys` are bounds on random lengths."""

    queries: int
    keys: int
    batch: int = 2
    heads: int = 2
    group: int = 1  # Query heads for each key head.
    dim: int = 64
    value_dim: int = 0  # 0: the same as dim.
    query_layout: str = "dense"
    key_layout: str = "dense"
    strides: str = "contiguous"
    alibi: bool = False
    sinks: bool = False
    through_lse: bool = False
    options: dict = dataclasses.field(default_factory=dict)
    seed: int = 0
    strict: bool = True

    def __str__(self):
        default = Case(-1, -1)
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != getattr(default, k))
        return f"Case({', '.join(changed)})"

    def build(self, device, dtype):
        """Return (q, k, v, grad_out, grad_lse) and the keywords."""
        torch.manual_seed(self.seed)
        pick = random.Random(self.seed)
        queries = _Side(self.query_layout, self.batch, self.queries, pick, device)
        keys = _Side(self.key_layout, self.batch, self.keys, pick, device)
        key_heads, value_dim = self.heads // self.group, self.value_dim or self.dim
        tensors = [
            queries.values(self.heads, self.dim, dtype),
            keys.values(key_heads, self.dim, dtype),
            keys.values(key_heads, value_dim, dtype),
            queries.values(self.heads, value_dim, dtype),
        ]
        grad_lse = queries.values(self.heads, 1, dtype)[..., 0].mT if self.through_lse else None
        options = self.options | queries.keywords("q") | keys.keywords("k")
        extra_type = pick.choice([torch.float32, dtype])
        if self.alibi:
            shape = pick.choice([(self.heads,), (self.batch, self.heads)])
            options["alibi_slopes"] = (0.3 * torch.rand(shape)).to(device, extra_type)
        if self.sinks:
            options["sinks"] = 2 * checks.randn(self.heads, device=device, dtype=extra_type)
        return (*(restride(x, self.strides) for x in tensors), grad_lse), options

    def check(self, device, dtype):
        tensors, options = self.build(device, dtype)
        results = checks.check(*tensors, label=f"{self} in {dtype}", strict=self.strict, **options)
        for name, given in zip(("dq", "dk", "dv", "out"), tensors, strict=False):
            assert not results[name][given.isnan()].any(), f"{self}: {name}'s padding is not zero"


class _Side:
    """Where the sequences of the queries, or of the keys, lie."""

    def __init__(self, layout, batch, longest, pick, device):
        def length(most):
            return pick.choice([0, most, most, *(pick.randint(0, most) for _ in range(5))])

        index_type = pick.choice([torch.int32, torch.int64])
        self.device, self.shape = device, (batch, longest)
        self.offsets = self.lengths = None
        room = [longest] * batch
        if "packed" in layout:
            room = [length(longest) for _ in room]
            self.offsets = torch.tensor([pick.choice([0, 0, 3]), *room]).cumsum(0).to(index_type)
            self.shape = (int(self.offsets[-1]) + pick.choice([0, 0, 5, 140]),)
        if "lengths" in layout:
            self.lengths = torch.tensor([length(most) for most in room], dtype=index_type)

    def values(self, heads, dim, dtype):
        used = torch.zeros(*self.shape, 1, 1, dtype=torch.bool)
        for rows in reference.rows_of(used, self.offsets, self.lengths):
            used[rows] = True
        values = checks.randn(*self.shape, heads, dim, device=self.device, dtype=dtype)
        return values.masked_fill(~used.to(self.device), math.nan)

    def keywords(self, side):
        given = {f"cu_seqlens_{side}": self.offsets, f"seqused_{side}": self.lengths}
        return {name: x.to(self.device) for name, x in given.items() if x is not None}


def restride(x, strides):
    """The same values elsewhere in memory, with NaN in the gaps."""
    *leading, tokens, heads, dim = x.shape
    if strides == "heads first":
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if strides == "sliced":
        room = x.new_full((*leading, tokens + 1, heads + 1, dim + 8), math.nan)
        return room[..., :tokens, 1:, :dim].copy_(x)
    if strides == "misaligned":
        return x.new_full((x.numel() + 2,), math.nan)[1:-1].view(x.shape).copy_(x)
    if strides == "strided dim":
        return x.new_full((*x.shape, 2), math.nan)[..., 0].copy_(x)
    return x


def random_case(seed, longest, dropout=False, softcap=False, any_scale=False, **fixed):
    """Random in everything that needs no new GPU kernel."""
    pick = random.Random(seed)

    def length():
        edge = pick.choice([32, 64, 128, 192, 256]) + pick.randint(-1, 1)
        return min(
            longest, pick.choice([edge, pick.randint(1, 20), *pick.sample(range(20, longest), 3)])
        )

    def reach():
        return pick.choice([None, 0, pick.randint(1, 20), pick.randint(20, longest)])

    choices = {
        "causal": (0.5, True),
        "align": (0.3, "top_left"),
        "window": (0.4, (reach(), reach())),
        "chunk": (0.2, pick.choice([1, 7, 64, 100, 128])),
        "scale": (0.3, pick.choice([0.05, 0.2, -0.1 if any_scale else 0.1])),
        "query_offset": (0.15, pick.randint(1, 150)),
        "key_offset": (0.15, pick.randint(1, 150)),
        "spare_multiprocessors": (0.15, pick.choice([8, 128, 1000])),
        "softcap": (softcap, pick.choice([1.0, 15.0, 50.0])),
        "dropout_p": (dropout, pick.choice([0.1, 0.17, 0.5])),
        "dropout_seed": (dropout, pick.getrandbits(62)),
        "head_offset": (0.3 * dropout, pick.randint(1, 9)),
    }
    options = {name: value for name, (chance, value) in choices.items() if pick.random() < chance}
    queries, layout, group = length(), pick.choice(LAYOUTS), pick.choice([1, 1, 2, 3, 8])
    return Case(
        queries=queries,
        keys=pick.choice([queries, length()]),
        batch=pick.randint(1, 4),
        heads=group * pick.randint(1, 3 if group < 8 else 1),
        group=group,
        query_layout=layout,
        key_layout=pick.choice([layout, layout, pick.choice(LAYOUTS)]),
        strides=pick.choice(["contiguous", *STRIDES]),
        through_lse=pick.random() < 0.3,
        options=options,
        seed=seed,
        strict=False,
        **fixed,
    )
