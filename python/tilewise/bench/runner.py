"""Checks that the contenders agree, then measures them."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch._functorch.config
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tilewise.bench.cases import Case
from tilewise.bench.contenders import OURS, Contender, Forward, HeadsFirst, UnfitError
from tilewise.bench.memory import peak_bytes
from tilewise.bench.timing import Call, Scope, median_seconds
from tilewise.bench.workload import Workload

PASSES = ("forward", "backward")


@dataclass(frozen=True)
class Measurement:
    case: Case
    phase: str  # One of PASSES.
    contender: str
    seconds: float
    peak_bytes: int | None  # For the backward, over both passes.

    @property
    def tflops(self) -> float:
        return self.case.flops(self.phase == "backward") / self.seconds / 1e12


@dataclass
class Results:
    hardware: str
    contenders: list[str]
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sound: bool = True  # tilewise ran every case, and nothing disagreed with it.


@dataclass(frozen=True)
class _Entrant:
    calls: dict[str, Call]  # By pass.
    scope: Scope
    peaks: dict[str, int | None]
    answers: list[torch.Tensor]  # The output, then the gradients.


def run_all(cases: Sequence[Case], contenders: Mapping[str, Contender], device: str) -> Results:
    """An interrupted run returns what it has."""
    threads = f"CPU, {torch.get_num_threads()} threads"
    results = Results(torch.cuda.get_device_name() if device == "cuda" else threads, [*contenders])
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    try:
        with progress:
            task = progress.add_task("", total=len(cases))
            for done, case in enumerate(cases):
                progress.update(task, description=case.title, completed=done, refresh=True)
                with _settings_for(case):
                    _run_case(case, contenders, device, results)
    except KeyboardInterrupt:
        results.notes.append("The run was interrupted.")
        results.sound = False
    return results


@contextlib.contextmanager
def _settings_for(case: Case) -> Iterator[None]:
    switches = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), switches.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(case.deterministic)
    switches.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        # A compiled backward can run twice only if it leaves its saved tensors alone.
        with torch._functorch.config.patch(donated_buffer=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        switches.fill_uninitialized_memory = before[1]  # type: ignore[attr-defined]


def _run_case(
    case: Case, contenders: Mapping[str, Contender], device: str, results: Results
) -> None:
    work = Workload(case, device)
    entrants: dict[str, _Entrant] = {}
    for name, contender in contenders.items():
        try:
            entrant = _enter(contender(work), work)
        except UnfitError:
            continue
        except Exception as error:  # A peer may refuse a case in any way it likes.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            results.notes.append(f"{case.title}: {name} did not run: {reason}")
            results.sound &= name != OURS
            continue
        if problem := _disagreement(case, entrant, next(iter(entrants.values()), entrant)):
            results.notes.append(f"{case.title}: {name} was left out: {problem}")
            results.sound = False
        else:
            entrants[name] = entrant

    scopes = {name: entrant.scope for name, entrant in entrants.items()}
    for phase in PASSES[: 1 + case.backward]:
        calls = {name: entrant.calls[phase] for name, entrant in entrants.items()}
        for name, seconds in median_seconds(calls, device, case.launch, scopes).items():
            peak = entrants[name].peaks[phase]
            results.measurements.append(Measurement(case, phase, name, seconds, peak))


def _enter(forward: Forward, work: Workload) -> _Entrant:
    device = work.q.device.type
    timed = forward if isinstance(forward, HeadsFirst) else None
    call, inputs = (timed.call, timed.inputs) if timed else (forward, work.inputs)
    scope: Scope = timed.scope if timed else contextlib.nullcontext

    def swapped(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2) if timed else x

    with scope():
        out = call()
    entrant = _Entrant({"forward": call}, scope, {}, [swapped(out.detach())])
    if work.case.backward:
        grad_out = swapped(work.grad_out)
        backward = partial(torch.autograd.grad, out, inputs, grad_out, retain_graph=True)
        entrant.answers.extend(map(swapped, backward()))
        entrant.calls["backward"] = backward
        entrant.peaks["backward"] = peak_bytes(lambda: work.gradients(forward(), False), device)
    entrant.peaks["forward"] = peak_bytes(forward, device)
    return entrant


def _disagreement(case: Case, entrant: _Entrant, first: _Entrant) -> str:
    """Dropout masks differ between contenders, so there it only asks for finite answers."""
    tolerance = (0.1 if case.eight_bit else 1e-4 if case.dtype == "float32" else 0.02) * case.spread
    names = ("output", "grad_q", "grad_k", "grad_v")
    for name, got, expected in zip(names, entrant.answers, first.answers, strict=False):
        error = float((got.float() - expected.float()).norm() / expected.float().norm())
        if not error < (float("inf") if case.dropout else tolerance):
            return f"its {name} differs from the first contender's by {error:.2g} of its norm"
    return ""
