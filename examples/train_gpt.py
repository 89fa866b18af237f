"""Trains a small byte-level GPT twice from one seed: with tilewise, and with plain attention.

The text is this repository's manual. Run it with `make demo`.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import tilewise
from tilewise.bench.memory import peak_bytes

REPOSITORY = Path(__file__).resolve().parent.parent
BYTE_VALUES = 256
HEAD_DIM = 64

# q, k, v and the result are [batch, tokens, heads, dim].
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def tilewise_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return tilewise.attention(q, k, v, causal=True)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q * HEAD_DIM**-0.5, k)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    weights = scores.masked_fill(future, -torch.inf).softmax(dim=-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v)


@dataclass(frozen=True)
class Setup:
    device: str
    layers: int
    width: int
    batch: int
    tokens: int
    steps: int = 40


SETUPS = {
    "cuda": Setup("cuda", layers=4, width=512, batch=2, tokens=2048),
    "cpu": Setup("cpu", layers=2, width=128, batch=1, tokens=2048),
}


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.from_heads(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, setup: Setup, attention: Attention) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, setup.width)
        self.positions = nn.Parameter(0.1 * torch.randn(setup.tokens, setup.width))
        self.blocks = nn.Sequential(*(Block(setup.width, attention) for _ in range(setup.layers)))
        self.head = nn.Sequential(nn.LayerNorm(setup.width), nn.Linear(setup.width, BYTE_VALUES))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(text) + self.positions))


class Training:
    def __init__(self, setup: Setup, attention: Attention) -> None:
        torch.manual_seed(0)
        self.device = setup.device
        self.model = GPT(setup, attention).to(setup.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.25 / setup.width)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            loss = nn.functional.cross_entropy(self.model(text[:, :-1]).mT, text[:, 1:])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # Waits for the GPU.
        self.seconds.append(time.perf_counter() - start)


def draw_batches(setup: Setup) -> Tensor:
    """[steps, batch, tokens + 1] bytes, from random places in the manual."""
    pages = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
    text = torch.tensor(list(b"\n".join(page.read_bytes() for page in pages)))
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text), (setup.steps, setup.batch, 1), generator=generator)
    return text[(starts + torch.arange(setup.tokens + 1)) % len(text)].to(setup.device)


def compare(setup: Setup) -> None:
    runs = [Training(setup, tilewise_attention), Training(setup, plain_attention)]
    batches = draw_batches(setup)

    def print_row(label: str, *cells: str) -> None:
        print(f"{label:24}" + "".join(f"{cell:>12}" for cell in cells), flush=True)

    print_row("", "tilewise", "plain")
    for step, batch in enumerate(batches, start=1):
        for run in runs:
            run.step(batch)
        if step % 5 == 0 or step in (1, setup.steps):
            print_row(f"Loss at step {step}", *(f"{run.losses[-1]:.4f}" for run in runs))

    print_row("Median step, ms", *(f"{1e3 * statistics.median(run.seconds):.1f}" for run in runs))
    peaks = [peak_bytes(partial(run.step, batches[0]), setup.device) for run in runs]
    print_row("A step's memory, MB", *(f"{peak / 1e6:.0f}" if peak else "?" for peak in peaks))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=list(SETUPS), default=default_device)
    parser.add_argument("--steps", type=positive)
    parser.add_argument("--tokens", type=positive, help="the length of a sequence")
    chosen = {name: value for name, value in vars(parser.parse_args()).items() if value}
    setup = replace(SETUPS[chosen["device"]], **chosen)
    print(
        f"A GPT of {setup.layers} layers and width {setup.width}, on {setup.device}, "
        f"in batches of {setup.batch} x {setup.tokens} tokens.\n"
    )
    compare(setup)


if __name__ == "__main__":
    main()
