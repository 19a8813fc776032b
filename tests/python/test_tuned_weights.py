"""An adapter or a checkpoint, as `model.pretrained` and as the model of heddle-predict."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf

from tiny_runs import BPE, CLASSIFIER, OTHER_TEXT, TEXT, losses_of, write_bert, write_rows
from tuning_runs import mean_loss, prepared_by, tokens_and_labels_in, write_decoder, write_run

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
