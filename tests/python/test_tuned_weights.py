"""An adapter or a checkpoint, as `model.pretrained` and as the model of heddle-predict."""

import json
import os
import re
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tiny_runs import BPE, CLASSIFIER, OTHER_TEXT, TEXT, config_of, losses_of, write_bert, write_rows
from tuning_runs import TUNING, mean_loss, prepared_by, tokens_and_labels_in, write_decoder, write_run

PROMPT = ("Thread", "--max-tokens=8")


def test_a_lora_runs_adapter_and_checkpoint_are_its_model(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "qwen3")
    lora = {"rank": 2, "alpha": 5, "targets": ["q_proj", "down_proj"]}
    write_run(tmp_path, {"pretrained": "base", "lora": lora, "attention": {"sinks": True}}, learning_rate=0.1)
    program("run.yaml", "train.output_dir=run")
    write_run(tmp_path, {}, steps=1)
    text = predict("run", *PROMPT)
    for number, weights in enumerate(["run/adapter", "run/checkpoints/step-4.safetensors"]):
        assert predict(weights, *PROMPT) == text
        program("run.yaml", f"model.pretrained={weights}", f"train.output_dir=next{number}")
        assert losses_of(tmp_path / f"next{number}")[0] == losses_of(tmp_path / "run")[-1]
        adapter = json.loads((tmp_path / f"next{number}/adapter/adapter_config.json").read_text())
        assert adapter == json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
        assert "rank 2 and alpha 5" in program(
            "run.yaml", f"model.pretrained={weights}", "model.lora.alpha=4", status=1
        )

    shutil.rmtree(tmp_path / "run/model")
    assert predict("run", *PROMPT) == text
    in_place = ("model.pretrained=run", "train.output_dir=run", "train.overwrite=true")
    assert "which it starts from" in program("run.yaml", *in_place, status=1)
    shutil.rmtree(tmp_path / "run")
    program("next0/config.yaml", "train.resume=true", "train.steps=2")


def test_an_adapter_from_peft_gives_pefts_loss_unless_it_is_another_method(program, tmp_path):
    write_decoder(tmp_path / "base", "llama", tie_word_embeddings=True)
    settings = {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "trainable_token_indices": [84, 32]}
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path / "adapter")
    write_run(tmp_path, {"pretrained": "adapter"}, steps=0)
    program("run.yaml", "train.output_dir=run")
    theirs = mean_loss(model, tokens_and_labels_in(prepared_by(program, tmp_path, "run.yaml") / "eval")).item()
    assert losses_of(tmp_path / "run")[0] == pytest.approx(theirs, rel=1e-5)

    file = tmp_path / "adapter/adapter_config.json"
    config = json.loads(file.read_text())
    for key, value in {"use_dora": True, "init_lora_weights": "pissa", "alpha_pattern": {"k_proj": 1}}.items():
        file.write_text(json.dumps(config | {key: value}))
        assert f"has {key} = " in program("run.yaml", status=1)


def test_an_adapter_on_a_layer_that_has_no_lora_is_refused_by_its_name(program, tmp_path):
    write_decoder(tmp_path / "base", "gemma4_text", vocab_size_per_layer_input=280, hidden_size_per_layer_input=4)
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "from_peft")
    write_run(tmp_path, {"pretrained": "from_peft"})
    error = program("run.yaml", status=1)
    assert "the adapter from_peft adapts a layer" in error and "per_layer" in error and "lora.targets" not in error


def test_a_checkpoint_from_scratch_brings_its_tokenizer_and_its_sizes(program, predict, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    program(*BPE, "train.learning_rate=0.1", "train.output_dir=run")
    checkpoint = "run/checkpoints/step-2.safetensors"
    assert predict(checkpoint, *PROMPT) == predict("run", *PROMPT)
    (tmp_path / "other.txt").write_text(OTHER_TEXT)
    data = {"path": "other.txt", "sequence_length": 16}
    config = {"model": {"pretrained": checkpoint}, "data": data, "train": {"steps": 0, "device": "cpu"}}
    (tmp_path / "next.yaml").write_text(json.dumps(config))
    program("next.yaml", "train.output_dir=next")
    for file in ("model/model.safetensors", "model/tokenizer.json"):
        assert (tmp_path / "next" / file).read_bytes() == (tmp_path / "run" / file).read_bytes()
    assert "was trained with 2" in program("next.yaml", "model.attention.num_heads=4", status=1)
    assert "needs a whole model" in program("next.yaml", "model.lora.rank=2", status=1)


def test_a_classifiers_adapter_knows_its_labels_outside_its_run(program, predict, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", "abc")
    program(*CLASSIFIER, "model.lora.rank=2", "train.learning_rate=0.1", "train.output_dir=run")
    shutil.copytree(tmp_path / "run/adapter", tmp_path / "adapter")
    ours, merged = (json.loads(predict(name, "rows.csv").splitlines()[0]) for name in ("adapter", "run"))
    assert ours == merged | {"probability": pytest.approx(merged["probability"], abs=2e-4)}


def test_an_adapter_and_a_checkpoint_keep_the_runs_end_token_and_positions(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "llama", max_position_embeddings=48)
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 4}, "positions": 96}, steps=40, learning_rate=0.05)
    # The data ends each example with a full stop, at which the base model goes on.
    prepared = shutil.copytree(prepared_by(program, tmp_path, "run.yaml"), tmp_path / "prepared", symlinks=True)
    stop = json.loads((tmp_path / "base/tokenizer.json").read_text())["model"]["vocab"]["."]
    (prepared / "ends.json").write_text(f"[0, {stop}]")
    program("run.yaml", "data.prepared=prepared", "train.output_dir=run")
    write_run(tmp_path, {}, steps=0)
    prompt = ("Thread 1 crosses", "--max-tokens=8")
    text = predict("run", *prompt)
    assert text.startswith(" thread") and "." not in text
    for number, weights in enumerate(["run/adapter", "run/checkpoints/step-40.safetensors"]):
        assert predict(weights, *prompt) == text
        program("run.yaml", f"model.pretrained={weights}", f"train.output_dir=next{number}")
        generation = hf.GenerationConfig.from_pretrained(tmp_path / f"next{number}/model")
        assert generation.eos_token_id == [0, stop]
        assert config_of(tmp_path / f"next{number}")["max_position_embeddings"] == 96


def test_an_adapter_is_refused_over_a_base_that_has_changed_unless_on_purpose(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 2}}, merge=False)
    program(*TUNING)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights["model.norm.weight"][3] += 1e-3
    save_file(weights, tmp_path / "base/model.safetensors")
    assert "remove the key base_checksum from run/adapter/notes.json" in predict("run", *PROMPT, status=1)
    assert "trained over other weights" in program("run.yaml", "model.pretrained=run", status=1)
    notes = json.loads((tmp_path / "run/adapter/notes.json").read_text())
    del notes["base_checksum"]
    (tmp_path / "run/adapter/notes.json").write_text(json.dumps(notes))
    predict("run", *PROMPT)


def test_the_tokenizer_in_an_adapters_folder_is_used_or_refused(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "!", "chat_template": template}
    (tmp_path / "base/tokenizer_config.json").write_text(json.dumps(settings))
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "base", pad_token="!")
    tokenizer.save_pretrained(tmp_path / "adapter")
    write_run(tmp_path, {"pretrained": "adapter"}, steps=0)
    program(*TUNING)

    tokenizer.chat_template = template.replace(": ", " says ")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert "has another chat template" in program("run/config.yaml", "train.output_dir=next", status=1)
    text = predict("adapter", *PROMPT, "--chat")
    assert text == predict("base", "user says Thread\nassistant says ", PROMPT[1])
    assert text != predict("base", "user: Thread\nassistant: ", PROMPT[1])


def test_lora_over_fresh_weights_loads_from_any_folder_and_for_any_seed(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"config": "base/config.json", "lora": {"rank": 2}}, seed=3, merge=False)
    (tmp_path / "elsewhere").mkdir()
    for name in ("base", "run.yaml", "rows.jsonl", "eval.jsonl"):
        shutil.move(tmp_path / name, tmp_path / "elsewhere")
    program(*TUNING, preexec_fn=lambda: os.chdir("elsewhere"))
    write_run(tmp_path, {"pretrained": "elsewhere/run"}, steps=0)
    program(*TUNING)
    assert losses_of(tmp_path / "run")[0] == losses_of(tmp_path / "elsewhere/run")[-1]
    for weights in ("elsewhere/run", "elsewhere/run/checkpoints/step-4.safetensors"):
        assert predict(weights, *PROMPT) == predict("run", *PROMPT)


def test_predict_counts_the_bytes_that_a_weight_takes_and_names_the_4_bit_way(program, predict, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 2}, "quantize": "nf4"}, steps=1)
    program(*TUNING)
    huge = {"hidden_size": 2**16, "intermediate_size": 2**20, "num_hidden_layers": 1024}
    (tmp_path / "run/model/config.json").write_text(json.dumps(config_of(tmp_path / "run") | huge))
    refusals = [predict("run", *PROMPT, f"--precision={name}", status=1) for name in ("float32", "bfloat16")]
    wide, half = (float(re.search(r"at least ([\d.]+) GB", refusal)[1]) for refusal in refusals)
    assert wide == pytest.approx(2 * half)
    assert "checkpoints/, which loads the 4-bit weights" in refusals[1] and "--precision=bfloat16" in refusals[0]
