"""A tiny random model of each family, with its unusual settings on, against `transformers`."""

import json

import pytest
import torch
import transformers as hf
from torch.nn import functional

SIZES = {"vocab_size": 70, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "max_position_embeddings": 64}
HEADS = {"num_key_value_heads": 2, "head_dim": 16}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 300.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.5}
LONG = SCALED | {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
DECODERS = {
    "llama": HEADS | {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3, "rope_parameters": LLAMA3},
    "llama, tied with yarn": {"tie_word_embeddings": True, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "llama, longrope": {"hidden_act": "gelu", "rope_parameters": LONG},
    "llama, dynamic": {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": HEADS | {"sliding_window": 6, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen2": SLIDING | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": HEADS | SLIDING | {"attention_bias": True, "rms_norm_eps": 1e-2},
    "gemma2": HEADS | {"sliding_window": 4, "query_pre_attn_scalar": 9},
    "gemma3_text": HEADS | {"sliding_window": 4, "query_pre_attn_scalar": 9, "sliding_window_pattern": 3},
    "gpt2": {"activation_function": "gelu"},
}
DECODERS["gemma2"] |= {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
DECODERS["gemma3_text"] |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
LENGTHS = [23, 2, 19]


def saved(kind, folder, family, settings):
    """Norms and biases get random values too, since their first ones would hide a fault."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family.partition(",")[0], **json.loads(json.dumps(SIZES | settings)))
    model = kind.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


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
        logits = model(tokens.to(device), attention_mask=mask.to(device)).logits[mask]
        return functional.cross_entropy(logits.float(), targets[mask].to(device)), logits

    if layout == "padded":
        inputs = {"tokens": tokens, "mask": mask, "targets": targets.masked_fill(~mask, -1)}
    else:
        inputs = {"tokens": tokens[mask][None], "lengths": torch.tensor(LENGTHS), "targets": targets[mask][None]}
    ours = probe("language_model", tmp_path, **inputs, **on(device))
    ours["logits"] = ours["logits"][mask] if layout == "padded" else ours["logits"][0]
    assert_matches(ours, model, run, device)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text", "gpt2"])
def test_greedy_generation_from_the_cache_gives_the_tokens_of_transformers(probe, tmp_path, family):
    model = saved(hf.AutoModelForCausalLM, tmp_path, family, DECODERS[family])
    prompts = [torch.randint(4, 70, (1, length)) for length in LENGTHS]
    ours = probe("generation", tmp_path, tokens=torch.cat(prompts, 1)[0], lengths=torch.tensor(LENGTHS))["tokens"]
    for prompt, tokens in zip(prompts, ours, strict=True):
        logits = model(torch.cat([prompt[0], tokens[:-1]])[None]).logits[0, prompt.size(1) - 1 :]
        assert logits.argmax(1).tolist() == tokens.tolist()


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_an_encoder_has_the_logits_and_gradients_of_transformers(probe, tmp_path, device, family):
    settings = {"hidden_dim": 48, "activation": "relu"} if family == "distilbert" else {"layer_norm_eps": 1e-3}
    model = saved(hf.AutoModelForSequenceClassification, tmp_path, family, settings)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    tokens = torch.randint(2, 70, mask.shape).masked_fill(~mask, model.config.pad_token_id)

    def run(model):
        logits = model(tokens.to(device), attention_mask=mask.to(device)).logits
        return -logits.float().log_softmax(1)[:, 0].mean(), logits

    assert_matches(probe("classifier", tmp_path, tokens=tokens, mask=mask, **on(device)), model, run, device)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ({"rope_parameters": {"rope_type": "proportional"}}, 'rope_type is "proportional"'),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mrope_section": [2, 2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"model_type": "mixtral"}, 'model_type is "mixtral"'),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(program, tmp_path, setting, cause):
    (tmp_path / "tiny.json").write_text(json.dumps(SIZES | {"model_type": "llama"} | setting))
    (tmp_path / "run.yaml").write_text("model: {config: tiny.json}")
    assert cause in program("run.yaml", "--print-config", status=1)
