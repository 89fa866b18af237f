import json
import os
import subprocess
import sys

import pytest

from tilewise.cli import main

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import tilewise.__main__"


def test_info_names_what_runs_here(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts.keys() >= {"tilewise", "Python", "PyTorch", "CPU", "NVRTC"}
    assert "GPU 0" in facts or facts["GPU"].startswith("none: ")
    assert facts["Kernel cache"].startswith(str(tmp_path))


def test_info_says_what_is_missing_and_how_to_get_it():
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_TORCH, "info"],
        env=os.environ | {"TILEWISE_NVRTC": "/nowhere/libnvrtc.so"},
        text=True,
    )
    facts = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert facts["PyTorch"] == "not installed"
    assert 'pip install "nvidia-cuda-nvrtc' in facts["NVRTC"]


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: tilewise" in capsys.readouterr().err
