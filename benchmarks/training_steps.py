"""Times whole training steps of Transformers models with random weights, as the papers do.

A step is the forward, the backward and AdamW, in bfloat16. Only the attention differs between the
contenders, which take turns.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from functools import partial

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise.transformers

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def decoder(config, batch, tokens):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(config.vocab_size, (batch, tokens))
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    return model, dict.fromkeys(["eager", *BACKENDS, "tilewise"], inputs)


def gpt2(batch, tokens):
    return decoder(transformers.GPT2Config(n_positions=tokens), batch, tokens)


def llama():
    """Two layers of Llama 3 8B, with a vocabulary of 32,000."""
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        num_key_value_heads=8,
        intermediate_size=14336,
        max_position_embeddings=32768,
    )
    model, inputs = decoder(config, 1, 32768)
    return model, {name: inputs[name] for name in ("eager", "cudnn", "fa2", "tilewise")}


def bert_large(batch=128, tokens=512):
    """Lengths are spread evenly up to 512. A contender that can drop the padding does."""
    config = transformers.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    model = transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.bfloat16)
    lengths = (torch.randperm(batch) + 1) * tokens // batch
    ids = torch.randint(config.vocab_size, (batch, tokens))
    positions = torch.arange(tokens).expand(batch, -1)
    used = positions < lengths[:, None]
    labels = torch.where(used & (torch.rand(ids.shape) < 0.15), ids, -100)
    rows = {"input_ids": ids, "labels": labels, "position_ids": positions}
    rows["token_type_ids"] = torch.zeros_like(ids)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    packed = {name: x[used][None] for name, x in rows.items()}
    packed |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": tokens}
    padded = rows | {"attention_mask": used}
    return model, {"eager": padded, "cudnn": padded, "fa2-packed": packed, "tilewise": packed}


def packed_fa2(_module, q, k, v, _mask, dropout, cu_seq_lens_q, max_length_q, **_):
    """PyTorch's own FlashAttention-2 kernel for packed sequences."""
    qkv = (x[0].transpose(0, 1) for x in (q, k, v))
    sequences = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    out = torch.ops.aten._flash_attention_forward(*qkv, *sequences, dropout, False, False)[0]
    return out[None], None


CASES = {
    "gpt2-1k": partial(gpt2, 32, 1024),
    "gpt2-4k": partial(gpt2, 4, 4096),
    "bert-large": bert_large,
    "llama-32k": llama,
}


def time_step(model, optimizer, name, inputs):
    model.set_attn_implementation("sdpa" if name in BACKENDS else name)
    optimizer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    began = time.perf_counter()
    with sdpa_kernel(BACKENDS[name]) if name in BACKENDS else contextlib.nullcontext():
        loss = model(**inputs).loss
        loss.backward()
    optimizer.step()
    assert loss.isfinite()
    return time.perf_counter() - began, torch.cuda.max_memory_allocated()


def run(case, rounds):
    with torch.device("cuda"):
        model, contenders = CASES[case]()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    steps = {name: [] for name in contenders}
    for _, name in itertools.product(range(1 + rounds), contenders):  # The first round warms up.
        try:
            if name in steps:
                steps[name].append(time_step(model, optimizer, name, contenders[name]))
        except RuntimeError as error:  # No memory, or no kernel.
            print(f"{case:11} {name:11} {str(error).partition('.')[0]}")
            del steps[name]
    medians = {name: statistics.median(t for t, _ in runs[1:]) for name, runs in steps.items()}
    for name, seconds in medians.items():
        print(
            f"{case:11} {name:11} {seconds * 1e3:7.1f} ms {seconds / medians['tilewise']:6.2f}x "
            f"{steps[name][-1][1] / 2**30:6.1f} GiB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tilewise.transformers.register()
    transformers.AttentionInterface.register("fa2-packed", packed_fa2)
    for case in arguments.case or CASES:
        run(case, arguments.rounds)


if __name__ == "__main__":
    main()
