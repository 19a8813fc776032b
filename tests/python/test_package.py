"""The Python package: its functions, and `attn_implementation="heddle"` against `transformers`' eager attention."""

import inspect
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf

import heddle
from conftest import ROOT
from heddle import huggingface

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": None}
DECODERS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LOCAL = {"local_attention": 6, "global_attn_every_n_layers": 2, "pad_token_id": 0}
MODELS = {name: (hf.AutoModelForCausalLM, sizes) for name, sizes in DECODERS.items()} | {
    "bert": (hf.AutoModelForMaskedLM, SIZES),
    "modernbert": (hf.AutoModelForMaskedLM, SIZES | LOCAL),
    "bart": (hf.AutoModelForSeq2SeqLM, {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}),
}


def both_models(name, device):
    kind, sizes = MODELS[name]
    models = []
    for implementation in ("heddle", "eager"):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(name, vocab_size=50, initializer_range=0.2, **sizes)
        models.append(kind.from_config(config, attn_implementation=implementation).to(device).eval())
    return models


def assert_same_step(models, batch):
    losses = [model(**batch).loss for model in models]
    ours, theirs = (
        torch.cat([one.flatten() for one in torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)])
        for loss, model in zip(losses, models, strict=True)
    )
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.fixture
def masks(monkeypatch):
    """The mask that each call of `attention` got."""
    seen = []

    def spy(query, key, value, mask, *arguments, **options):
        seen.append(mask)
        return heddle.attention(query, key, value, mask, *arguments, **options)

    monkeypatch.setattr(huggingface, "attention", spy)
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_has_eagers_loss_and_gradients_without_a_dense_mask(device, masks, name):
    tokens = torch.randint(3, 50, (3, 20), device=device)
    real = torch.arange(20, device=device) < torch.tensor([[20], [13], [4]], device=device)
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}
    assert_same_step(both_models(name, device), batch)
    assert {mask.shape for mask in masks if mask is not None} == {(3, 1, 1, 20)}


@pytest.mark.parametrize("name", DECODERS)
def test_packed_rows_take_the_packed_kernel(device, masks, name):
    tokens = torch.randint(3, 50, (2, 20), device=device)
    positions = torch.tensor([[*range(12), *range(8)], [*range(20)]], device=device)
    models, layout = both_models(name, device), {"position_ids": positions, "use_cache": False}
    if not models[1](tokens, **layout).logits[0, 12:].allclose(models[1](tokens[:1, 12:]).logits[0], atol=1e-3):
        pytest.skip(f"does not apply: this transformers lets {name}'s packed sequences see each other")
    assert_same_step(models, {"input_ids": tokens, "labels": tokens} | layout)
    assert not masks


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_generation_gives_eagers_tokens(device, name, padded, cache):
    tokens = torch.randint(3, 50, (2, 7), device=device)
    real = torch.arange(7, device=device) >= torch.tensor([[0], [4 * padded]], device=device)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (
        model.generate(tokens, attention_mask=real.long(), **options) for model in both_models(name, device)
    )
    assert ours.tolist() == theirs.tolist()


def test_a_mask_with_a_part_of_the_models_own_is_dense():
    config = both_models("llama", "cpu")[0].config
    mask = hf.masking_utils.create_causal_mask(
        config, torch.ones(1, 3, 32), None, None, or_mask_function=lambda batch, head, query, key: key == 2
    )
    assert mask.int().tolist() == [[[[1, 0, 1], [1, 1, 1], [1, 1, 1]]]]


def test_a_position_bias_joins_the_mask():
    heads, bias = torch.randn(3, 2, 2, 5, 8), torch.randn(1, 2, 5, 5)
    real = torch.arange(5) < torch.tensor([5, 3]).view(2, 1, 1, 1)
    output, _ = huggingface.attend(None, *heads, real, position_bias=bias)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, bias.masked_fill(~real, -torch.inf))
    torch.testing.assert_close(output, expected.transpose(1, 2))


def test_a_compiled_model_has_eagers_loss_and_gradients():
    ours, theirs = both_models("gemma2", "cpu")
    ours.compile(backend="aot_eager")
    tokens = torch.randint(3, 50, (2, 20))
    assert_same_step([ours, theirs], {"input_ids": tokens, "labels": tokens})


def test_every_operator_is_a_function_with_its_schema():
    names = {name.removeprefix("heddle::") for name in torch._C._dispatch_get_all_op_names() if "heddle::" in name}
    for name in (name for name in names if not name.startswith("_")):
        parameters = dict(inspect.signature(getattr(heddle, name)).parameters)
        shared = heddle.Options.__annotations__ if parameters.pop("options", None) else {}
        schema = [one for one in getattr(torch.ops.heddle, name).default._schema.arguments if one.name not in shared]
        assert [(one.name, one.kind == one.KEYWORD_ONLY, one.default) for one in parameters.values()] == [
            (one.name, one.kwarg_only, one.default_value if one.has_default_value() else inspect.Parameter.empty)
            for one in schema
        ]


def test_a_wheel_for_another_torch_says_so(tmp_path):
    shutil.copytree(ROOT / "python/heddle", tmp_path / "heddle")
    (tmp_path / "heddle/prefix").mkdir()
    (tmp_path / "heddle/prefix/torch-version").write_text("2.0.1+cpu")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", "import heddle"], env=environment, capture_output=True, text=True)
    assert f"built for torch 2.0.1+cpu, but this is torch {torch.__version__}" in done.stderr
