"""Q, K and V from trained models, whose scores are far more peaked than random ones.

Captures are kept in $TILEWISE_TEST_CAPTURES, or else in pytest's cache, so that a machine with no
network can be given them.
"""

import os
from pathlib import Path

import pytest
import torch

import checks

LAYERS = {"openai-community/gpt2": (0, 4, 11), "HuggingFaceTB/SmolLM2-135M": (0, 12, 29)}
TOKENS = 512


def capture(name):
    transformers = pytest.importorskip("transformers")
    calls = []

    def record(module, q, k, v, _mask, scaling=None, **_):
        calls.append([x.transpose(1, 2).half().contiguous() for x in (q, k, v)])
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None

    transformers.AttentionInterface.register("record", record)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(
            name, attn_implementation="record", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    with torch.no_grad():
        model(tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids)
    return {layer: calls[layer] for layer in LAYERS[name]}


@pytest.fixture(params=LAYERS)
def layers(request):
    folder = Path(
        os.environ.get("TILEWISE_TEST_CAPTURES") or request.config.cache.mkdir("captures")
    )
    path = folder / f"{request.param.split('/')[1]}.pt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        private = path.with_suffix(f".{os.getpid()}")  # Another test process may be reading.
        torch.save(capture(request.param), private)
        private.replace(path)
    return torch.load(path)


@checks.on_devices([*checks.HALVES, torch.float32], checks.HALVES)
def test_real_activations(layers, device, dtype):
    for layer, qkv in layers.items():
        checks.check(*(x.to(device, dtype) for x in qkv), causal=True, label=f"layer {layer}")
