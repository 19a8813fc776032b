"""`model/` has the form of the pretrained model: its types, its towers and its whole config.json."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tiny_runs import config_of, files_in, losses_of
from tuning_runs import TUNING, assert_gives_last_loss, assert_heddle_goes_on, write_decoder, write_run

LORA = {"rank": 2, "alpha": 7}
TEXT_SIZES = {"vocab_size": 280, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
TEXT_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": 0}
TOWER_SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_TOWERS = {
    "gemma3": {"text_config": TEXT_SIZES, "vision_config": TOWER_SIZES | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": TEXT_SIZES | {"global_head_dim": 8, "hidden_size_per_layer_input": 0},
        "vision_config": TOWER_SIZES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    },
    "qwen3_5": {
        "text_config": TEXT_SIZES
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16},
    },
}


def types_in(folder):
    return {name: tensor.dtype for name, tensor in load_file(folder / "model.safetensors").items()}


def write_in_bfloat16(folder):
    """The final norm stays in float32, as some tensors of real checkpoints do."""
    write_decoder(folder, "llama")
    weights = load_file(folder / "model.safetensors")
    rounded = {name: weight if name == "model.norm.weight" else weight.bfloat16() for name, weight in weights.items()}
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("lora", [None, LORA])
def test_the_model_is_rounded_once_to_the_pretrained_types_or_to_save_dtype(program, tmp_path, lora):
    write_in_bfloat16(tmp_path / "base")
    write_run(tmp_path, {"pretrained": "base", "lora": lora})
    program(*TUNING, "train.save_dtype=float32")
    exact = load_file(tmp_path / "run/model/model.safetensors")
    assert {weight.dtype for weight in exact.values()} == {torch.float32}
    for key, name in [("auto", "bfloat16"), ("float16", "float16")]:
        program(*TUNING, "train.resume=true", f"train.save_dtype={key}")
        types = types_in(tmp_path / "base") if key == "auto" else dict.fromkeys(exact, torch.float16)
        expected = {name: weight.to(types[name]) for name, weight in exact.items()}
        torch.testing.assert_close(load_file(tmp_path / "run/model/model.safetensors"), expected, atol=0, rtol=0)
        assert config_of(tmp_path / "run")["dtype"] == name


def test_a_weight_that_overflows_float16_is_not_saved(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    weights = load_file(tmp_path / "base/model.safetensors")
    weights["model.embed_tokens.weight"][279] = 1e5
    save_file(weights, tmp_path / "base/model.safetensors")
    write_run(tmp_path, {"pretrained": "base"}, save_dtype="float16")
    assert "embed_tokens.weight overflows float16" in program(*TUNING, status=1)
    assert not (tmp_path / "run/model").exists() and (tmp_path / "run/checkpoints/step-4.safetensors").exists()


def test_without_merging_a_run_stands_for_its_adapter_and_can_be_merged_later(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", "lora": LORA}, merge=False)
    assert "needs model.lora" in program(*TUNING, "model.lora=null", status=1)
    program(*TUNING)
    assert not (tmp_path / "run/model").exists()
    text = predict("run", "Thread", "--max-tokens=8")
    program(*TUNING, "train.resume=true", "train.merge=true")
    assert predict("run/model", "Thread", "--max-tokens=8") == text

    merged = files_in(tmp_path / "run/model")
    program(*TUNING, "train.resume=true")
    assert files_in(tmp_path / "run/model") == merged
    program(*TUNING, "train.resume=true", "train.precision=bfloat16")
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == merged["model.safetensors"]
    assert predict("run", "Thread", "--max-tokens=8") == text
    assert "so it is removed" in program(*TUNING, "train.resume=true", "train.steps=5")
    assert not (tmp_path / "run/model").exists()


def write_with_towers(folder, family, **settings):
    write_decoder(folder, "gpt2")  # for its tokenizer
    config = hf.AutoConfig.for_model(family, **WITH_TOWERS[family], **settings)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 5).half()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return weights


@pytest.mark.parametrize(("family", "lora"), [("gemma3", None), *((family, LORA) for family in WITH_TOWERS)])
def test_the_text_model_trains_and_the_towers_are_saved_unchanged(program, tmp_path, family, lora):
    base, run = tmp_path / "base", tmp_path / "run"
    before = write_with_towers(base, family)
    write_run(tmp_path, {"pretrained": "base", "lora": lora})
    program(*TUNING)
    assert losses_of(run)[-1] < losses_of(run)[0] - 0.01

    after = load_file(run / "model/model.safetensors")
    assert types_in(run / "model") == types_in(base)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert (run / "model/preprocessor_config.json").read_text() == '{"do_resize": false}'
    config = json.loads((base / "config.json").read_text())
    assert config_of(run).items() >= {key: value for key, value in config.items() if key != "text_config"}.items()

    models = [hf.AutoModelForImageTextToText.from_pretrained(run / "model")]
    if lora:
        models.append(peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(base), run / "adapter"))
        program("run.yaml", "model={pretrained: run/adapter}", "train.steps=0", "train.output_dir=adapted")
        assert losses_of(tmp_path / "adapted")[0] == pytest.approx(losses_of(run)[-1], abs=1e-5)
    assert_gives_last_loss(program, tmp_path, *models)
    assert_heddle_goes_on(program, tmp_path)


def test_the_whole_models_key_ties_qwens_tables(program, tmp_path):
    assert "lm_head.weight" not in write_with_towers(tmp_path / "base", "qwen3_5", tie_word_embeddings=True)
    write_run(tmp_path, {"pretrained": "base"})
    program(*TUNING)
    assert_gives_last_loss(program, tmp_path, hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model"))


def test_a_run_does_not_go_on_with_a_tower_that_has_changed(program, tmp_path):
    weights = write_with_towers(tmp_path / "base", "gemma3")
    write_run(tmp_path, {"pretrained": "base", "lora": LORA})
    program(*TUNING)
    saved = files_in(tmp_path / "run/model")
    name = next(name for name in weights if "vision_tower" in name)
    save_file(weights | {name: weights[name] + 1}, tmp_path / "base/model.safetensors", {"format": "pt"})
    assert "has another vision tower" in program(*TUNING, "train.resume=true", "train.steps=5", status=1)
    assert files_in(tmp_path / "run/model") == saved
    save_file(weights, tmp_path / "base/model.safetensors", {"format": "pt"})
    program(*TUNING, "train.resume=true", "train.steps=5")


def test_fresh_weights_from_a_config_with_towers_are_a_text_model(program, tmp_path):
    write_with_towers(tmp_path / "base", "gemma3")
    write_run(tmp_path, {"config": "base/config.json"})
    program(*TUNING)
    assert config_of(tmp_path / "run")["model_type"] == "gemma3_text"
    assert_gives_last_loss(program, tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"))
