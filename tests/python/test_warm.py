import os
import subprocess
import sys

import pytest
import torch
import transformers

from tilewise.cli import main, warm
from tilewise.cli.warm import Layer


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("gpt2", [Layer(12, 12, 64, 64, dropout=True)]),
        ("gemma2", [Layer(8, 4, 256, 256, softcap=True)]),
        ("deepseek_v3", [Layer(128, 128, 192, 128)]),
        ("t5", [Layer(8, 8, 64, 64, dropout=True, bias=True)]),
        ("gemma3", [Layer(8, 4, 256, 256), Layer(12, 12, 64, 64)]),
    ],
)
def test_layers_are_read_from_a_configuration(kind, layers):
    assert list(warm.layers_of(transformers.AutoConfig.for_model(kind))) == layers


def test_every_kind_of_call_is_made(monkeypatch):
    kinds, attention = set(), warm.tilewise.attention

    def record(*qkv, **keywords):
        kinds.update(keywords)
        return attention(*qkv, **keywords)

    monkeypatch.setattr(warm.tilewise, "attention", record)
    warm.exercise(Layer(2, 1, 16, 8, True, True, True, True), torch.bfloat16, "cpu", training=True)
    assert kinds >= {"alibi_slopes", "bias", "dropout_p", "left_padding", "mask", "seqused_k"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required"), (["--head-dim", "0"], "positive"), (["gpt2", "--alibi"], "not both")],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["warm", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_a_warmed_layer_compiles_nothing_more(tmp_path):
    environment = os.environ | {"TILEWISE_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tilewise", "warm", "--head-dim", "64"]
    subprocess.run(command, check=True, env=environment)
    warmed = set(tmp_path.rglob("*"))
    step = (
        "import torch, tilewise\n"
        "x = torch.ones(3, 3000, 8, 64, dtype=torch.bfloat16, device='cuda', requires_grad=True)\n"
        "tilewise.attention(x, x, x).backward(x)"
    )
    subprocess.run([sys.executable, "-c", step], check=True, env=environment)
    assert warmed and set(tmp_path.rglob("*")) == warmed
