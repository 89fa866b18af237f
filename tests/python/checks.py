"""The accuracy criterion, and the ways to run a call under it."""

import contextlib
import functools
import math
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import reference
import tilewise

native = functools.partial(tilewise.attention, return_lse=True)

# Keywords that get a gradient. `table` is handed to score_mod, which so captures it.
LEARNED = ("sinks", "bias", "table")


def on_devices(cpu, cuda):
    """Parametrise (device, dtype). The GPU has no float64."""
    rows = [pytest.param("cpu", dtype, id=f"cpu-{str(dtype)[6:]}") for dtype in cpu]
    rows += [
        pytest.param("cuda", dtype, id=f"cuda-{str(dtype)[6:]}", marks=pytest.mark.gpu)
        for dtype in cuda
    ]
    return pytest.mark.parametrize(("device", "dtype"), rows)


HALVES = (torch.bfloat16, torch.float16)
every_dtype = on_devices((*HALVES, torch.float32, torch.float64), (*HALVES, torch.float32))


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    """Drawn on the CPU, so that both devices see the same values."""
    return torch.randn(shape).to(device, dtype)


def random_qkv(device="cpu", dtype=torch.bfloat16, shape=(2, 100, 4, 64)):
    return [randn(*shape, device=device, dtype=dtype) for _ in "qkv"]


@contextlib.contextmanager
def wrapped_allocators(wrap):
    """Within it, each result and workspace of the binding is replaced by `wrap(tensor)`."""
    quick = torch._C._dynamo.guards
    allocators = {"empty_like": torch, "_empty_strided_cpu": quick, "_empty_strided_cuda": quick}

    def wrapped(allocate):
        return lambda *arguments, **keywords: wrap(allocate(*arguments, **keywords))

    workspaces = {}

    def take_workspace(size, _stream):
        words = quick._empty_strided_cuda(((size + 3) // 4,), (1,), torch.int32)
        workspaces[words.data_ptr()] = words
        return words.data_ptr()

    with pytest.MonkeyPatch.context() as patch:
        for name, module in allocators.items():
            patch.setattr(module, name, wrapped(getattr(module, name)))
        for name, function in (("alloc", take_workspace), ("delete", workspaces.pop)):
            name = f"_cuda_cudaCachingAllocator_raw_{name}"
            patch.setattr(torch._C, name, function, raising=False)  # A CPU build has neither.
        yield


@contextlib.contextmanager
def poisoned_allocator():
    """Fills new outputs and workspace with NaN. The deterministic mode does so for torch.empty."""

    def poison(x):
        if x.is_floating_point():
            return x.fill_(math.nan)
        return x.fill_(2**31 - 1) if x.dtype == torch.int32 else x  # The workspace.

    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with wrapped_allocators(poison):
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def differentiate(attend, q, k, v, grad_out, grad_lse=None, **options):
    """The results and gradients, by name, of a function that returns out or (out, lse)."""
    leaves = {"dq": q, "dk": k, "dv": v} | {f"d{name}": options.get(name) for name in LEARNED}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items() if x is not None}
    options |= {name: leaves[f"d{name}"] for name in LEARNED if f"d{name}" in leaves}
    if "table" in options:
        options["score_mod"] = functools.partial(options["score_mod"], table=options.pop("table"))
    outputs = attend(leaves["dq"], leaves["dk"], leaves["dv"], **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    given = [(y, g) for y, g in zip(outputs, (grad_out, grad_lse), strict=False) if g is not None]
    gradients = torch.autograd.grad(
        [y for y, _ in given],
        list(leaves.values()),
        [g.to(y.dtype) for y, g in given],
        materialize_grads=True,
    )
    results = dict(zip(("out", "lse"), (y.detach() for y in outputs), strict=False))
    return results | dict(zip(leaves, gradients, strict=True))


def check(
    q,
    k,
    v,
    grad_out=None,
    grad_lse=None,
    *,
    label="",
    attend=None,
    strict=True,
    units=None,
    **options,
):
    """Compare tilewise, or `attend(q, k, v)`, with the reference under `options`.

    The backward takes sum(grad_out * out) from the rounded out. Where a row has a single key, or
    a gradient is a single sum, plain attention can have next to no error to set beside that one.
    Unless `strict`, what that sum's error does to each gradient is allowed on top.

    `units` has the size of each result whose terms are not near 1, as a power of two.
    """
    __tracebackhide__ = True
    if grad_out is None:
        grad_out = randn(*q.shape[:-1], v.shape[-1], device=q.device, dtype=q.dtype)
    with poisoned_allocator():
        if attend is None:
            ours = differentiate(native, q, k, v, grad_out, grad_lse, **options)
        else:
            ours = differentiate(attend, q, k, v, grad_out, grad_lse)
    plain = differentiate(reference.attention, q, k, v, grad_out, grad_lse, **options)
    options |= {name: options[name].double() for name in LEARNED if options.get(name) is not None}
    in_float64 = functools.partial(
        differentiate, reference.attention, q.double(), k.double(), v.double(), **options
    )
    exact = in_float64(grad_out, grad_lse)

    def in_units(results):
        return results | {name: results[name] / unit for name, unit in (units or {}).items()}

    def find_faults(allowed):
        results = [in_units(x) for x in (ours, plain, exact)]
        faults = (_fault(name, allowed.get(name, 0), *results) for name in ours)
        return "; ".join(filter(None, faults))

    faults = find_faults({})
    if faults and not strict:
        effects = in_float64(None, (grad_out * (ours["out"] - exact["out"])).nansum(-1).mT)
        effects = in_units(effects)
        del effects["out"], effects["lse"]
        sum_error = 2 * math.sqrt(v.shape[-1]) * torch.finfo(ours["lse"].dtype).eps
        faults = find_faults({name: 1.1 * x.abs().max() + sum_error for name, x in effects.items()})
    if faults:
        pytest.fail(f"{label}: {faults}", pytrace=False)
    return ours


def compare(ours, plain, exact, label=""):
    """Each is a dict of results by name, `out` among them."""
    __tracebackhide__ = True
    faults = "; ".join(filter(None, (_fault(name, 0, ours, plain, exact) for name in ours)))
    if faults:
        pytest.fail(f"{label}: {faults}", pytrace=False)


def _fault(name, allowed, *results):
    """The error may be twice plain attention's, plus the rounding that no method avoids."""
    ours, plain, exact = (result[name] for result in results)
    if ours.shape != exact.shape:
        return f"{name} is {list(ours.shape)}, not {list(exact.shape)}"
    if ours.numel() == 0:
        return None
    dtype = results[0]["out"].dtype
    error, plain_error = ((x - exact).abs().masked_fill(x == exact, 0) for x in (ours, plain))
    largest = exact.nan_to_num(0, 0, 0).abs().max().item()
    # Plain attention can be exact by luck, and in float64 it is the reference itself.
    stored = torch.finfo(dtype).eps / 2 * largest
    summed = (1e-13 if dtype == torch.float64 else 1e-6) * max(largest, 1)
    if largest < 1e-9:  # Terms far above 1 have cancelled.
        summed *= 100
    bound = 2 * plain_error.nan_to_num(0, 0).max().item() + stored + summed
    error = (error - allowed).nan_to_num(math.inf, math.inf)
    wrong = error > bound
    if not wrong.any():
        return None
    places = wrong.nonzero()
    worst = places[error[wrong].argmax()].tolist()
    return (
        f"{name}{worst} is {ours[tuple(worst)]:.6g}, not {exact[tuple(worst)]:.6g} "
        f"({error.max() / bound:.3g} times the bound; {len(places)} wrong, within "
        f"{places.amin(0).tolist()}..{places.amax(0).tolist()} of {list(ours.shape)})"
    )


def check_cases(cases, device, dtype):
    """Run every case, and report each failure on one line."""
    __tracebackhide__ = True
    failures = []
    for case in cases:
        try:
            case.check(device, dtype)
        except pytest.fail.Exception as failure:
            failures.append(failure.msg)
    if failures:
        pytest.fail(
            "\n".join([f"{len(failures)} of {len(cases)} cases:", *failures[:4]]), pytrace=False
        )


def assert_same_bits(actual, expected):
    __tracebackhide__ = True
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def run_python(script, **environment):
    """Run a script in a new process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
