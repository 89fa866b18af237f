"""attn_implementation="tilewise" beside eager attention, on small random models and real ones."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tilewise.transformers

tilewise.transformers.register()

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 95,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
HYBRID = {**GROUPED, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {**HYBRID, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": {**HYBRID, "query_pre_attn_scalar": 8},
    "gpt_oss": {**HYBRID, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
}
ENCODERS = {"modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2}, "bert": {}}
TOKENS = 19
PADDINGS = {
    "none": [],
    "right": [range(12, TOKENS)],
    "left": [range(4)],
    "gaps": [range(2), range(7, 9), range(17, TOKENS)],
}


def small(kind, device="cpu"):
    """The same weights with eager attention and with tilewise."""
    config = AutoConfig.for_model(kind, **SMALL, **(DECODERS | ENCODERS)[kind])
    maker = AutoModelForCausalLM if kind in DECODERS else AutoModel
    return pair(maker.from_config(config, attn_implementation="eager").to(device))


def pair(eager):
    ours = copy.deepcopy(eager.eval())
    ours.set_attn_implementation("tilewise")
    for module in ours.modules():  # T5's halves each have a copy of the configuration.
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("tilewise")
    return eager, ours


def batch(padding, device="cpu"):
    mask = torch.ones(3, TOKENS, dtype=torch.int64)
    for hidden in PADDINGS[padding]:
        mask[1, hidden] = 0
    ids = torch.randint(2, 95, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def results(model, run):
    """The output, and the gradients of a fixed random function of it."""
    model.zero_grad()
    out = run(model).float()
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    (out * weights.to(out.device)).sum().backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"out": out.detach(), **gradients}


def assert_same(ours, eager):
    assert ours.keys() == eager.keys()
    for name, right in eager.items():
        assert (ours[name] - right).norm() <= 1e-4 * right.norm() + 2e-5, name


def unpadded(inputs, **keywords):
    return lambda model: model(**inputs, **keywords)[0][inputs["attention_mask"].bool()]


def generate(model, inputs, tokens=8, **keywords):
    out = model.generate(
        **inputs,
        **keywords,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return out.sequences, torch.stack(out.logits)


def assert_generates_alike(eager, ours, inputs, **keywords):
    expected = generate(eager, inputs, **keywords)
    torch.testing.assert_close(generate(ours, inputs, **keywords), expected, atol=1e-3, rtol=1e-4)


@pytest.fixture
def no_dense_mask(monkeypatch):
    def refuse(_):
        pytest.fail("A known mask became an N x N tensor.")

    monkeypatch.setattr(tilewise.transformers._mask.Mask, "dense", refuse)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", [*DECODERS, *ENCODERS])
def test_outputs_and_gradients(kind, padding, request):
    if (kind, padding) != ("llama4_text", "gaps"):
        request.getfixturevalue("no_dense_mask")
    eager, ours = small(kind)
    run = unpadded(batch(padding))
    assert_same(results(ours, run), results(eager, run))


@pytest.mark.parametrize("how", ["no cache", "cache", "offsets", "padded"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "bert", "modernbert"])
@pytest.mark.usefixtures("no_dense_mask")
def test_packed_documents_do_not_see_each_other(kind, how):
    eager, ours = small(kind)
    documents = [torch.randint(2, 95, (1, n)) for n in (7, 1, 11, 3)]
    ids = torch.cat(documents, 1)
    positions = torch.cat([torch.arange(x.shape[1]) for x in documents])[None]
    keywords = {"use_cache": how == "cache"} if kind in DECODERS else {}
    if how == "offsets" or kind == "modernbert":  # Its layers are never given the positions.
        offsets = torch.tensor([0, 7, 8, 19, 22], dtype=torch.int32)
        keywords |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    elif how == "padded":
        ids, positions = (torch.nn.functional.pad(x, (0, 3)) for x in (ids, positions))
        keywords["attention_mask"] = ids != 0
    assert_same(
        results(ours, lambda model: model(ids, position_ids=positions, **keywords)[0][:, :22]),
        results(eager, lambda model: torch.cat([model(x)[0] for x in documents], 1)),
    )


@pytest.mark.parametrize(
    ("padding", "keywords"),
    [
        ("left", {}),
        ("none", {"cache_implementation": "static"}),
        ("left", {"cache_implementation": "static"}),
        ("left", {"prefill_chunk_size": 3}),
        ("right", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_generation(kind, padding, keywords):
    inputs = batch(padding)
    if padding == "right":  # New tokens leave a gap. The last of the prompt must be a real one.
        inputs["attention_mask"][:, -1] = 1
    static = "cache_implementation" in keywords
    if static and kind == "llama4_text" and transformers.__version__.startswith("5.17."):
        pytest.skip("this version of Transformers fails here with any attention")
    assert_generates_alike(*small(kind), inputs, **keywords)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching(kind):
    eager, ours = small(kind)
    prompts = [torch.randint(2, 95, (n,)).tolist() for n in (3, 21, 9)]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    outputs = ours.generate_batch(prompts, settings, limits, progress_bar=False)
    found = {tuple(x.prompt_ids): x.generated_tokens for x in outputs.values()}
    for prompt in prompts:
        expected = eager.generate(torch.tensor([prompt]), settings)[0, len(prompt) :]
        assert found[tuple(prompt)] == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_of_the_users_own(dtype):
    eager, ours = small("llama")
    ids = batch("none")["input_ids"]
    keep = (torch.rand(3, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    added = torch.where(keep, 0, torch.finfo().min)
    assert_same(
        results(ours, lambda model: model(ids, keep if dtype == torch.bool else added)[0]),
        results(eager, lambda model: model(ids, added)[0]),
    )


def test_an_unknown_predicate_is_honoured():
    """As Gemma 3 lets the tokens of an image see each other."""
    inputs = batch("left")
    images = torch.where(torch.arange(TOKENS) // 5 == 1, 0, -1).expand(3, -1)

    def run(model):
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embedded, inputs["attention_mask"], None, block_sequence_ids=images
        )
        return model(inputs["input_ids"], mask)[0][inputs["attention_mask"].bool()]

    eager, ours = small("llama")
    assert_same(results(ours, run), results(eager, run))


def test_the_relative_bias_of_t5_gets_its_gradient():
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=2)
    eager, ours = pair(AutoModel.from_config(config, attn_implementation="eager"))
    inputs = batch("right") | {"decoder_input_ids": torch.randint(96, (3, 7))}
    assert_same(*(results(model, lambda model: model(**inputs)[0]) for model in (ours, eager)))


def test_checkpointing_replays_dropout():
    _, ours = small("bert")
    run = unpadded(batch("right"))
    torch.manual_seed(1)
    plain = results(ours.train(), run)
    ours.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_same(results(ours, run), plain)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.usefixtures("no_dense_mask")
def test_a_model_compiles_as_one_graph(padded):
    _, ours = small("mistral")
    inputs = batch("left")
    if not padded:
        inputs = {"input_ids": inputs["input_ids"], "position_ids": torch.arange(TOKENS)[None] % 8}
    expected = ours(**inputs, use_cache=False).logits
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**inputs, use_cache=False).logits, expected)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_decoding_from_a_static_cache_compiles_once(padding):
    eager, ours = small("llama")
    inputs, graphs = batch(padding), []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=backend)
    assert_generates_alike(eager, ours, inputs, cache_implementation="static")
    assert len(graphs) == 2  # The prompt's, and every later token's.


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_is_told_so(kind):
    model = AutoModel.from_config(
        AutoConfig.for_model(kind, **SMALL), attn_implementation="tilewise"
    )
    with pytest.raises((TypeError, AttributeError), match="mask by itself"):
        model(**batch("right"))


def test_attention_weights_are_refused():
    with pytest.raises(NotImplementedError, match="output_attentions"):
        small("llama")[1](**batch("none"), output_attentions=True)


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", "modernbert"])
def test_autocast_is_as_accurate_as_with_eager(kind, padding, device):
    eager, ours = small(kind, device)
    run = unpadded(batch(padding, device))

    def narrow(model):
        with torch.autocast(device, torch.bfloat16):
            return run(model)

    def flat(found):
        return torch.cat([x.flatten() for x in found.values()])

    exact, baseline = flat(results(eager, run)), flat(results(eager, narrow))
    assert (flat(results(ours, narrow)) - exact).norm() <= 2 * (baseline - exact).norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_in_half_precision(cache, device):
    eager, ours = small("mistral", device)
    inputs = batch("left", device)
    tokens, logits = generate(
        ours.half(), inputs, 3, cache_implementation=cache, disable_compile=True
    )
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    whole = {"input_ids": tokens, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
    exact, baseline = (eager.to(t)(**whole).logits[:, -4:-1] for t in (torch.float, torch.half))
    assert (logits.transpose(0, 1) - exact).norm() <= 2 * (baseline - exact).norm()


def pretrained(maker, name):
    try:
        return [
            maker.from_pretrained(name, attn_implementation=kind, dtype=torch.float32)
            for kind in ("eager", "tilewise")
        ]
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")


def sentences(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = ["translate English to German: The house by the river is small.", "Paris is the"]
    return tokenizer(text, padding=True, return_tensors="pt")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_decoders(name):
    models = pretrained(AutoModelForCausalLM, name)
    assert_generates_alike(*models, sentences(name, "left"), tokens=4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_real_t5(cache):
    name = "google-t5/t5-small"
    models = pretrained(transformers.AutoModelForSeq2SeqLM, name)
    assert_generates_alike(*models, sentences(name, "right"), tokens=4, cache_implementation=cache)


def test_real_whisper():
    models = pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    inputs = {"input_features": torch.randn(1, 80, 3000) / 2}
    assert_generates_alike(*models, inputs, tokens=4, language="en")


@torch.no_grad()
def test_real_bert():
    name = "google-bert/bert-base-uncased"
    eager, ours = pretrained(transformers.AutoModelForMaskedLM, name)
    inputs = sentences(name, "right")
    torch.testing.assert_close(ours(**inputs).logits, eager(**inputs).logits, atol=1e-3, rtol=0)


@torch.no_grad()
def test_real_vit():
    maker = transformers.AutoModelForImageClassification
    eager, ours = pretrained(maker, "google/vit-base-patch16-224")
    image = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(ours(image).logits, eager(image).logits, atol=1e-4, rtol=0)
