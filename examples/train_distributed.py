"""Trains a small language model on one long sequence that the ranks share.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tilewise.distributed

WIDTH, HEADS, BYTES = 128, 2, 256


class Layer(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        # Only here do tokens meet, so the rest of the model needs no change.
        out = tilewise.distributed.attention(q, k, v, self.group, causal=True)
        x = x + self.project(out.flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, group, tokens):
        super().__init__()
        self.embed, self.place = nn.Embedding(BYTES, WIDTH), nn.Embedding(tokens, WIDTH)
        self.layers = nn.Sequential(
            Layer(group), Layer(group), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)
        )

    def forward(self, text, positions):
        return self.layers(self.embed(text) + self.place(positions))


def train(group, device, tokens, steps):
    """Returns each step's loss. The text is this file, repeated."""
    torch.manual_seed(0)
    model = Model(group, tokens).to(device)
    model = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    source = torch.tensor(list(Path(__file__).read_bytes()), device=device)
    places = torch.arange(tokens + 1, device=device)[None]
    whole = source[places % len(source)]
    # Shift the targets before sharding, and shard the positions like the text.
    text, targets, positions = (
        tilewise.distributed.shard(x, group) for x in (whole[:, :-1], whole[:, 1:], places[:, :-1])
    )

    losses = []
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            logits = model(text, positions)
            loss = nn.functional.cross_entropy(logits[0], targets[0], reduction="sum") / tokens
        optimizer.zero_grad()
        (loss * group.size()).backward()  # The shares add up, but the wrapper takes their mean.
        optimizer.step()
        dist.all_reduce(total := loss.detach(), group=group)
        losses.append(total.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    device = "cuda" if on_gpus else "cpu"
    losses = train(dist.group.WORLD, device, arguments.tokens, arguments.steps)
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks on {device}: loss {losses[0]:.3f} to {losses[-1]:.3f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
