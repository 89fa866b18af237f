import os
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import importlib.metadata
import sys

import torch
import transformers

import flash_attn
import flash_attn_interface
from flash_attn.bert_padding import pad_input
from flash_attn.flash_attn_interface import _flash_attn_varlen_backward
from flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_3.flash_attn_interface import _flash_attn_forward

for function in (flash_attn.flash_attn_func, flash_attn_interface.flash_attn_func, pad_input):
    assert function.__module__.startswith("tilewise.")
assert importlib.metadata.version("flash-attn") == flash_attn.__version__

device = sys.argv[1]
if device == "cpu":  # Transformers would refuse flash attention, which tilewise can run here.
    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
    transformers.PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
assert transformers.utils.is_flash_attn_2_available()
config = transformers.MistralConfig(
    vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=2, sliding_window=5,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15,
)
model = transformers.MistralForCausalLM(config).to(device)
ids = torch.randint(96, (2, 19), device=device)
mask = torch.arange(19, device=device) >= torch.tensor([[0], [4]], device=device)
model.set_attn_implementation("eager")
exact, baseline = model(ids, mask).logits[mask], model.half()(ids, mask).logits[mask]
model.set_attn_implementation("flash_attention_2")
assert model.config._attn_implementation == "flash_attention_2"
assert (model(ids, mask).logits[mask] - exact).norm() <= 2 * (baseline - exact).norm()
"""


def test_transformers_runs_flash_attention_2_on_the_installed_shim(tmp_path, device):
    source = shutil.copytree(Path(__file__).parents[2] / "shim", tmp_path / "shim")
    install = ["pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", *install, tmp_path / "site", source], check=True)
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", PROGRAM, device], check=True, env=environment)
