"""A tiny random model of each family, with its unusual settings on, against `transformers`."""

import json
import subprocess

import pytest
import torch
import transformers as hf
from torch.nn import functional

from tiny_families import DECODERS, ENCODERS, LONG, SCALED, SIZES, saved
from tiny_runs import CLASSIFIER, WORDS, losses_of, write_bert, write_gpt2, write_rows
from tuning_runs import TUNING, exports_of, prepared_by, tokens_and_labels_in, write_run

LENGTHS = [23, 2, 19]


def results_of(model, run, autocast=False):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss, logits = run(model)
    loss.backward()
    results = {"logits": logits} | {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: value.detach().cpu().float() for name, value in results.items()}


def assert_matches(ours, model, run, device):
    """In bfloat16 the error may be twice, and a gradient's three times, that of `transformers` under autocast."""
    exact = results_of(model.to(device), run)
    plain = results_of(model, run, autocast=True) if device == "cuda" else exact
    largest_gradient = max(value.abs().max() for name, value in exact.items() if name != "logits")
    for name, expected in exact.items():
        # A key's bias has no gradient but rounding errors, so a small one is measured against the largest.
        size = max(expected.abs().max(), 0 if name == "logits" else largest_gradient / 100)
        allowed = (2 if name == "logits" else 3) * (plain[name] - expected).abs().max()
        assert (ours[name] - expected).abs().max() <= allowed + size * (2**-6 if device == "cuda" else 1e-4), name


def on(device):
    return {"on_gpu": torch.ones(1)} if device == "cuda" else {}


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_has_the_logits_and_gradients_of_transformers(probe, tmp_path, device, family, layout):
    model = saved(hf.AutoModelForCausalLM, tmp_path, family, DECODERS[family])
    tokens, targets = torch.randint(70, (2, len(LENGTHS), max(LENGTHS)))
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]

    def run(model):
        # Llama's dynamic and longrope angles follow the batch's longest sequence. Elsewhere a packed one is alone.
        if layout == "padded" or family in ("llama, longrope", "llama, dynamic"):
            logits = model(tokens.to(device), attention_mask=mask.to(device)).logits[mask]
        else:
            logits = torch.cat([model(tokens[n, None, :end].to(device)).logits[0] for n, end in enumerate(LENGTHS)])
        return functional.cross_entropy(logits.float(), targets[mask].to(device)), logits

    if layout == "padded":
        inputs = {"tokens": tokens, "mask": mask, "targets": targets.masked_fill(~mask, -1)}
    else:
        inputs = {"tokens": tokens[mask][None], "lengths": torch.tensor(LENGTHS), "targets": targets[mask][None]}
    ours = probe("language_model", tmp_path, **inputs, **on(device))
    ours["logits"] = ours["logits"][mask] if layout == "padded" else ours["logits"][0]
    assert_matches(ours, model, run, device)


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3", "qwen3_5_text", "gemma2", "gemma3_text", "gemma4_text", "smollm3", "phi3", "olmo3", "gpt2"],
)
def test_greedy_generation_from_the_cache_gives_the_tokens_of_transformers(probe, tmp_path, family):
    model = saved(hf.AutoModelForCausalLM, tmp_path, family, DECODERS[family])
    prompts = [torch.randint(4, 70, (1, length)) for length in LENGTHS]
    ours = probe("generation", tmp_path, tokens=torch.cat(prompts, 1)[0], lengths=torch.tensor(LENGTHS))["tokens"]
    for prompt, tokens in zip(prompts, ours, strict=True):
        logits = model(torch.cat([prompt[0], tokens[:-1]])[None]).logits[0, prompt.size(1) - 1 :]
        assert logits.argmax(1).tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"partial_rotary_factor": 0.5, "rope_interleaved": True}),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 2.0, "mrope_section": [2, 2]}}),
        ("llama", {"rope_scaling": SCALED | {"type": "yarn", "finetuned": True, "beta_fast": 0}}),
        ("llama, longrope", {"rope_parameters": LONG | {"mscale": 2.0, "mscale_all_dim": 1.0}}),
        ("gemma3_text", {"rope_scaling": SCALED | {"rope_type": "yarn", "truncate": False}}),
    ],
)
def test_a_rotary_key_that_transformers_ignores_is_ignored(probe, tmp_path, family, keys):
    saved(hf.AutoModelForCausalLM, tmp_path, family, DECODERS[family])
    file, tokens = tmp_path / "config.json", torch.randint(70, (1, 23))
    config = json.loads(file.read_text())
    if family == "llama":
        del config["rope_parameters"]
    file.write_text(json.dumps(config | keys))
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")(tokens).logits
    ours = probe("language_model", tmp_path, tokens=tokens, targets=tokens.clone())["logits"]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_generation_follows_each_key_of_the_models_generation_config(probe, tmp_path):
    model = saved(hf.AutoModelForCausalLM, tmp_path, "llama", {"eos_token_id": None, "num_hidden_layers": 1})
    prompt = torch.arange(4, 60)[None, :40]
    plain = model.generate(prompt, max_new_tokens=12)[0, 40:].tolist()
    for keys in [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [plain[2:4], [69, plain[0]]]},
        {"suppress_tokens": [plain[1], 999]},
        {"begin_suppress_tokens": [plain[0]]},
        {"eos_token_id": plain[1], "min_new_tokens": 2},
        {"eos_token_id": [plain[1]], "min_length": 42},
    ]:
        (tmp_path / "generation_config.json").write_text(json.dumps(keys))
        expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path).generate(prompt, max_new_tokens=12)[0, 40:]
        ours = probe("generation", tmp_path, tokens=prompt[0], lengths=torch.tensor([40]), temperature=torch.zeros(1))
        assert ours["tokens"][0].tolist() == expected.tolist() != plain[: len(expected)], keys
    (tmp_path / "generation_config.json").write_text('{"min_p": 1.0}')
    ours = probe("generation", tmp_path, tokens=prompt[0], lengths=torch.tensor([40]), temperature=torch.tensor(9.0))
    assert ours["tokens"][0].tolist() == plain


@pytest.mark.parametrize(
    ("kind", "file", "keys", "cause"),
    [
        ("generation", "generation_config.json", {"num_beams": 4}, "num_beams = 4, which is not implemented"),
        ("generation", "generation_config.json", {"typical_p": 0.5}, "typical_p = 0.5"),
        ("merged", "config.json", {"lora_targets": ["q_proj", "v_prj"]}, "'v_prj' is none of this model's projections"),
    ],
)
def test_the_library_refuses_what_it_would_leave_out(probe, capfd, tmp_path, kind, file, keys, cause):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / file).write_text(json.dumps(SIZES | {"model_type": "llama"} | keys))
    with pytest.raises(subprocess.CalledProcessError):
        probe(kind, tmp_path, tokens=torch.tensor([1]), lengths=torch.tensor([1]), temperature=torch.ones(1))
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_has_the_logits_and_gradients_of_transformers(probe, tmp_path, device, family):
    model = saved(hf.AutoModelForSequenceClassification, tmp_path, family, ENCODERS[family])
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    tokens = torch.randint(2, 70, mask.shape).masked_fill(~mask, model.config.pad_token_id)

    def run(model):
        logits = model(tokens.to(device), attention_mask=mask.to(device)).logits
        return -logits.float().log_softmax(1)[:, 0].mean(), logits

    assert_matches(probe("classifier", tmp_path, tokens=tokens, mask=mask, **on(device)), model, run, device)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "smollm3", "phi3", "olmo3"])
def test_a_decoders_exports_give_the_runs_last_loss(program, tmp_path, family):
    write_gpt2(tmp_path / "base")
    for name in ("model.safetensors", "generation_config.json"):
        (tmp_path / "base" / name).unlink()
    vocabulary = {"vocab_size": 280, "vocab_size_per_layer_input": 280, "eos_token_id": 0}
    saved(hf.AutoModelForCausalLM, tmp_path / "base", family, DECODERS[family] | vocabulary)
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 2}})
    program(*TUNING)
    losses = losses_of(tmp_path / "run")
    assert losses[-1] < losses[0] - 0.01
    examples = tokens_and_labels_in(prepared_by(program, tmp_path, "run.yaml") / "eval")
    for model in exports_of(tmp_path / "run", tmp_path / "base"):
        # Each example runs alone, since padding would give Phi-3 the angles of a longer one.
        logits = torch.cat([model.eval()(tokens[None, :-1]).logits[0] for tokens, _ in examples])
        loss = functional.cross_entropy(logits, torch.cat([labels[1:] for _, labels in examples]))
        assert loss.item() == pytest.approx(losses[-1], abs=1e-4)


def test_modernberts_exports_give_the_runs_last_loss(program, tmp_path):
    write_bert(tmp_path / "bert", hf.ModernBertForMaskedLM, pad_token_id=0)
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    (tmp_path / "eval.csv").write_text("text,label\nred silk,b\n")
    program(*CLASSIFIER, "model.lora.rank=2", "data.eval_path=eval.csv", "train.learning_rate=0.05", *TUNING[1:])
    tokens = torch.tensor([[WORDS.index(word) for word in ("[CLS]", "red", "silk", "[SEP]")]])
    for model in exports_of(tmp_path / "run", tmp_path / "bert", hf.AutoModelForSequenceClassification):
        loss = functional.cross_entropy(model.eval()(tokens).logits, torch.tensor([1]))
        assert loss.item() == pytest.approx(losses_of(tmp_path / "run")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ({"rope_parameters": {"rope_type": "axial"}}, 'rope_type is "axial"'),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, but must be an integer from 1 to 4096"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"hidden_size": None}, "hidden_size is null"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"model_type": "mixtral"}, 'model_type is "mixtral"'),
        ({"model_type": "qwen3_moe", "num_experts": 8}, "num_experts is 8: it is a mixture of experts"),
        ({"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}}, "it is a mixture of experts"),
        ({"model_type": "qwen3_5_text", "hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 3}, "must divide num_heads = 32"),
        ({"model_type": "gemma4", "text_config": {"enable_moe_block": True}}, "it is a mixture of experts"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"skip": ["mlp"]}}}, "per_layer_config has"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "a layer of each type before the last"),
        ({"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must have an entry for each"),
        ({"model_type": "olmo3", "rope_scaling": {"type": "linear", "factor": 2}}, "rename the key to rope_type"),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 2}}, "rename the key to rope_type"),
        ({"model_type": "olmo3", "clip_qkv": 8}, "clip_qkv"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(program, tmp_path, setting, cause):
    (tmp_path / "tiny.json").write_text(json.dumps(SIZES | {"model_type": "llama"} | setting))
    (tmp_path / "run.yaml").write_text("model: {config: tiny.json}")
    assert cause in program("run.yaml", "--print-config", status=1)


def test_a_pretrained_config_may_leave_out_its_width_but_not_nest_without_end(program, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_attention_heads": 16}')
    (tmp_path / "run.yaml").write_text("model: {pretrained: .}")
    assert "embed_dim: 4096\n    num_heads: 16\n    num_kv_heads: 16\n    head_dim: 256" in program(
        "run.yaml", "--print-config"
    )
    (tmp_path / "config.json").write_text('{"extra": ' + "[" * 200_000 + "]" * 200_000 + "}")
    assert "config.json is nested more than 64 levels deep" in program("run.yaml", "--print-config", status=1)
