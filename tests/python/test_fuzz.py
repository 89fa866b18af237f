"""Random calls against float64, with guard bands around every buffer.

A variant fixes what a GPU kernel is compiled for, and its cases vary all the rest.
TILEWISE_TEST_CASES sets how many each variant gets.
"""

import dataclasses
import functools
import math
import os
import random

import pytest
import torch

import checks
import families
import tilewise
from cases import Case, random_case
from guards import guarded
from serving import Call, Step, random_step
from test_eight_bit import check_case
from test_masks import on, patchy_mask, random_layout

BF16, F16 = torch.bfloat16, torch.float16
HOOKS = {"softcap": True, "alibi": True, "dropout": True, "sinks": True}


@dataclasses.dataclass(frozen=True)
class Training:
    case: Case
    masked: bool
    fixed_bias: bool  # With no gradient for the bias, the backward takes other kernels.

    def check(self, device, dtype):
        pick = random.Random(f"ranges {self.case.seed}")
        tensors, options = self.case.build(device, dtype)
        reach = 3 if dtype == F16 else 30
        q_size, v_size = (2.0 ** pick.choice([0, pick.randint(-reach, reach)]) for _ in "qv")
        spread = pick.choice([1, 1, 1 / 16, 4, 16])  # Of the scores.
        for x, size in zip(
            tensors, (spread * q_size, 1 / q_size, v_size, 1 / v_size), strict=False
        ):
            x *= size
        units = {"out": v_size, "dq": 1 / q_size, "dk": max(spread, 1) * q_size, "dv": 1 / v_size}
        if self.masked:
            options |= self._masks(pick, device, dtype)
        with guarded() as guards:
            options = {name: guards.around(x) for name, x in options.items()}
            if self.fixed_bias:
                options["attend"] = functools.partial(checks.native, **options)
            options |= {"label": f"{self} in {dtype}", "strict": False, "units": units}
            checks.check(*map(guards.around, tensors), **options)

    def _masks(self, pick, device, dtype):
        case = self.case
        shape = (case.batch, case.heads, case.queries, case.keys)
        bias = checks.randn(*shape, dtype=dtype)
        if pick.random() < 0.3:
            bias = bias.masked_fill(~patchy_mask(pick, shape), -math.inf)
        masks = {"mask": patchy_mask(pick, shape), "bias": bias}
        masks = {name: on(device, random_layout(pick, x)) for name, x in masks.items()}
        if self.fixed_bias and pick.random() < 0.5:
            return {"bias": masks["bias"]}
        if pick.random() < 0.4:
            size = masks["block_size"] = pick.choice([(128, 128), (16, 16), (50, 33)])
            blocks = (-(-case.queries // size[0]), -(-case.keys // size[1]))
            masks["block_mask"] = (torch.rand(*shape[:2], *blocks) < 0.7).to(device)
        return masks


@dataclasses.dataclass(frozen=True)
class Serving:
    step: Step

    def check(self, device, dtype):
        call = Call(self.step, device, dtype)
        with guarded() as guards:
            call.caches = [guards.around(x, may_change=True) for x in call.caches]
            qkv = guards.around(call.q), call.caches[0], call.caches[-1][..., : call.value_dim]
            keywords = {name: guards.around(x) for name, x in call.keywords.items()}
            results = tilewise.attention(*qkv, return_lse=True, **keywords)
        call.check(*results)


@dataclasses.dataclass(frozen=True)
class EightBit:
    case: Case
    kind: str

    def check(self, device, dtype):
        if self.kind == "8bit" and device == "cuda" and not families.runs_hopper_kernels():
            pytest.skip("needs Hopper's kernels")
        with guarded():
            check_case(self.case, self.kind, device, dtype)


def eight_bit(kind, **fixed):
    return lambda seed, longest: EightBit(random_case(seed, longest, **fixed), kind)


def training(masked=False, fixed_bias=False, **fixed):
    def draw(seed, longest):
        case = random_case(seed, longest, **fixed)
        if masked:
            case = dataclasses.replace(case, query_layout="dense", key_layout="dense")
        if fixed_bias and seed % 2:  # A GPU loads it in tiles only if its rows begin on 16 bytes.
            case = dataclasses.replace(case, keys=-(-case.keys // 8) * 8)
        return Training(case, masked, fixed_bias)

    return draw


def serving(page_sizes=(0,), **fixed):
    def draw(seed, _longest):
        pick = random.Random(f"pages {seed}")
        drawn = {"page_size": pick.choice(page_sizes), "packed": pick.random() < 0.3}
        return Serving(random_step(seed, **drawn, **fixed))

    return draw


PAGES = (1, 5, 16, 64, 256)
VARIANTS = {
    "64": (BF16, training(dim=64)),
    "128": (BF16, training(dim=128)),
    "256": (F16, training(dim=256)),
    "72 with hooks": (BF16, training(dim=72, any_scale=True, **HOOKS)),
    "192 and 128": (F16, training(dim=192, value_dim=128, sinks=True)),
    "512": (BF16, training(dim=512)),
    "masks": (BF16, training(dim=64, masked=True)),
    "cache": (BF16, serving(dim=128, sinks=True)),
    "pages": (F16, serving(PAGES, append=True, rotary="halves")),
    "float8 pages": (BF16, serving(PAGES, dim=128, float8=True)),
    "latent": (BF16, serving((64,), latent="whole", heads=16, key_heads=1)),
    "float32": (torch.float32, training(dim=64)),
    "8bit": (BF16, eight_bit("8bit", dim=128, sinks=True)),
    "float8": (BF16, eight_bit("float8", dim=128)),
    "64 with a fixed bias": (BF16, training(dim=64, masked=True, fixed_bias=True)),
    "128 with a fixed bias": (F16, training(dim=128, masked=True, fixed_bias=True)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_calls_stay_in_their_buffers(device, variant):
    dtype, draw = VARIANTS[variant]
    count, longest = (3, 150) if device == "cpu" else (30, 500)
    count = int(os.getenv("TILEWISE_TEST_CASES", count))
    first = 10**6 * (1 + list(VARIANTS).index(variant))
    checks.check_cases([draw(first + i, longest) for i in range(count)], device, dtype)


def test_float32_scores_over_few_keys_are_as_exact_as_plain_attention():
    """Six keys, and scores near 16. One chain of additions for each dot product is not enough."""
    dtype, draw = VARIANTS["float32"]
    draw(12_000_069, 150).check("cpu", dtype)


def test_a_write_past_a_result_is_noticed(device):
    with pytest.raises(AssertionError, match="stray"), guarded():
        out = tilewise.attention(*checks.random_qkv(device))
        out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
