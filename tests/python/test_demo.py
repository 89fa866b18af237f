import runpy
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples/train_gpt.py"


def test_the_demos_loss_falls_and_follows_plain_attentions(device, capsys, monkeypatch):
    arguments = ["--device", device, "--steps", "10", "--tokens", "256"]
    monkeypatch.setattr(sys, "argv", [str(DEMO), *arguments])
    runpy.run_path(str(DEMO), run_name="__main__")

    lines = capsys.readouterr().out.splitlines()
    rows = [line.split()[-2:] for line in lines if line.startswith("Loss")]
    ours, plain = ([float(row[column]) for row in rows] for column in (0, 1))
    assert ours == pytest.approx(plain, rel=1e-4 if device == "cpu" else 1e-2)
    assert ours[-1] < 0.9 * ours[0]
    assert lines[-2].startswith("Median step") and lines[-1].startswith("A step's memory")
