"""Runs on rows of examples, with LoRA, and what uses their results."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tiny_runs import BYTES, CLASSIFIER, CONFIGS, TEXT, WORDS, losses_of, write_bert, write_rows
from tiny_tokenizers import downloaded, write_json_lines
from tuning_runs import TUNING, exports_of, mean_loss, prepared_by, tokens_and_labels_in, write_decoder, write_run


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen3", None), ("gemma3_text", ["q_proj", "v_proj", "down_proj"]), ("gpt2", None)]
)
def test_both_exports_give_the_runs_last_loss(program, tmp_path, family, targets):
    write_decoder(tmp_path / "base", family)
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 2, "alpha": 7, "targets": targets}}, eval_every=2)
    assert "0 examples were cut" in program(*TUNING)
    losses = losses_of(tmp_path / "run")
    assert len(losses) == 3 and losses[-1] < losses[0] - 0.01
    examples = tokens_and_labels_in(prepared_by(program, tmp_path, "run.yaml") / "eval")
    for model in exports_of(tmp_path / "run", tmp_path / "base"):
        assert mean_loss(model.eval(), examples).item() == pytest.approx(losses[-1], abs=1e-4)
    checkpoint = load_file(tmp_path / "run/checkpoints/step-4.safetensors")
    assert all(".lora_" in name for name in checkpoint if name.startswith("model/"))


def test_smollm2_follows_transformers_with_peft(program, predict, tmp_path):
    base = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = [("What is a heddle?", "A wire with an eye."), ("And a weft?", "The thread that crosses.")]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns]
    system = [{"role": "system", "content": "Be brief."}]
    write_run(
        tmp_path, {"pretrained": str(base), "lora": {"rank": 4}}, batch_size=1, learning_rate=3e-4, weight_decay=0
    )
    for name in ("rows.jsonl", "eval.jsonl"):
        write_json_lines(tmp_path / name, [{"messages": system + chat} for chat in chats])
    # One row holds both chats, so every step has the same batch.
    run = ("run.yaml", "data.sequence_length=96", "train.log_every=20", "train.save_dtype=float32")
    printed = program(*run, "train.steps=0", "train.merge=false", "train.output_dir=start")
    assert "2 examples in 1 rows" in printed and "has not learned" not in printed
    program(*run, "train.steps=20", "train.output_dir=run")

    examples = tokens_and_labels_in(prepared_by(program, tmp_path, *run))
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "start/adapter", is_trainable=True)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], weight_decay=0)
    for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines():
        step = json.loads(line)
        optimizer.zero_grad()
        loss = mean_loss(model, examples)
        assert loss.item() == pytest.approx(step["loss"], abs=1e-3), step["step"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = step["learning_rate"]
        optimizer.step()

    merged, adapted = exports_of(tmp_path / "run", base)
    for export in (merged, adapted):
        assert mean_loss(export, examples).item() == pytest.approx(losses_of(tmp_path / "run")[-1], abs=1e-3)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    prompt = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt")
    tokens = merged.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].size(1) :]
    answer = predict("run", turns[0][0], "--chat", "--max-tokens=16")
    assert answer == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


def test_a_step_does_not_depend_on_its_passes(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base"})
    program("run.yaml", "train.batch_size=6", "train.output_dir=whole")
    program("run.yaml", "train.accumulation_steps=3", "train.activation_checkpointing=true", "train.output_dir=cut")
    whole, cut = (losses_of(tmp_path / name, "metrics.jsonl") for name in ("whole", "cut"))
    assert cut == pytest.approx(whole, abs=1e-5)


def test_long_examples_are_counted_and_a_long_text_loses_nothing(program, tmp_path):
    write_run(tmp_path, {"layers": 1, "vocab_size": 256, "attention": {"embed_dim": 8, "num_heads": 2}}, steps=0)
    write_json_lines(tmp_path / "eval.jsonl", [{"text": "x" * 99}])
    rows = [("a", "b"), ("a" * 10, "b" * 60), ("a" * 60, "b")]
    write_json_lines(tmp_path / "rows.jsonl", [{"prompt": prompt * 2, "completion": answer} for prompt, answer in rows])
    fates = "1 went on in further examples; 1 lost their end; 1 had only their prompt left, and were left out"
    assert f"3 examples were cut at data.sequence_length = 48: {fates}" in program(*TUNING)


def test_all_of_a_plain_evaluation_file_is_scored(program, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "eval.txt").write_text(TEXT[:100])
    program(*BYTES, "data.eval_path=eval.txt", "train.output_dir=run")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    windows = [torch.tensor([*TEXT[:100].encode()[start : start + 17]]) for start in range(0, 99, 16)]
    expected = mean_loss(model, [(window, window) for window in windows])
    assert losses_of(tmp_path / "run")[-1] == pytest.approx(expected.item(), abs=1e-4)


def test_a_lora_run_on_fresh_weights_resumes_but_not_on_other_ones(program, tmp_path, device):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"config": "base/config.json", "lora": {"rank": 2, "dropout": 0.1}}, device=device)
    settings = ("train.deterministic=true", "train.checkpoint_every=2")
    program(*TUNING, *settings)
    unbroken = losses_of(tmp_path / "run", "metrics.jsonl")
    (tmp_path / "run/checkpoints/step-4.safetensors").unlink()
    assert "the frozen blocks.0" in program(*TUNING, *settings, "train.resume=true", "train.seed=1", status=1)
    assert "Resuming from" in program(*TUNING, *settings, "train.resume=true")
    assert losses_of(tmp_path / "run", "metrics.jsonl") == unbroken


def test_a_llama_from_scratch_is_saved_for_transformers(program, predict, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = ("model.layers=1", "model.vocab_size=256", "model.mlp_width=16", "model.attention.embed_dim=36")
    run = (CONFIGS / "llama_135m.yaml", *sizes, "data.tokenizer=bytes", "train.precision=float32", *BYTES[3:])
    assert "only Heddle" not in program(*run, "train.output_dir=run")
    model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "run/model")
    tokens = model.generate(torch.tensor([[*b"Thread"]]), max_new_tokens=5, do_sample=False)[0, 6:]
    assert predict("run", "Thread", "--max-tokens=5") == bytes(tokens.tolist()).decode() + "\n"
    first, again, other = (predict("run", "Thread", "--temperature=1", f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert predict("run", "Thread", "--max-tokens=5", "--temperature=9", "--top-p=1e-6") == predict(
        "run", "Thread", "--max-tokens=5"
    )
    assert "--top-k needs a --temperature" in predict("run", "Thread", "--top-k=2", status=1)
    assert "--output is for autoencoder" in predict("run", "Thread", "--output=x", status=1)


def test_a_target_that_the_model_lacks_is_refused(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", "lora": {"targets": ["c_attn"]}})
    assert "'c_attn' is none of this model's projections: down_proj, gate_proj" in program(*TUNING, status=1)


def test_a_classifier_with_lora_labels_a_file_as_its_exports_do(program, predict, tmp_path):
    write_bert(tmp_path / "bert", hf.BertForSequenceClassification)
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    write_rows(tmp_path / "eval.csv", ["b"], count=5)
    settings = ("model.lora.rank=2", "data.eval_path=eval.csv", "train.learning_rate=0.05", "train.output_dir=run")
    assert "24 texts to train on, 5 held out" in program(*CLASSIFIER, *settings)
    (tmp_path / "new.txt").write_text("wool\nred silk\n")
    lines = [json.loads(line) for line in predict("run", "new.txt").splitlines()]
    assert [line["text"] for line in lines] == ["wool", "red silk"]
    tokens = torch.tensor([[WORDS.index(word) for word in ("[CLS]", "red", "silk", "[SEP]")]])
    for model in exports_of(tmp_path / "run", tmp_path / "bert", hf.AutoModelForSequenceClassification):
        probability = model.eval()(tokens).logits.softmax(1)[0, "ab".index(lines[1]["label"])].item()
        assert lines[1]["probability"] == pytest.approx(probability, abs=1e-4) and probability >= 0.5
    write_rows(tmp_path / "eval.csv", ["c"], count=5)
    assert "labels that the training data lacks: 'c'" in program(
        *CLASSIFIER, *settings, "train.overwrite=true", status=1
    )


def test_an_autoencoder_reconstructs_an_image_at_its_own_size(program, predict, tmp_path):
    image = pytest.importorskip("PIL.Image")
    (tmp_path / "photos").mkdir()
    image.new("RGB", (21, 18), "red").save(tmp_path / "photos/red.jpg")
    data = ("data.path=photos", "data.eval_path=photos", "data.image_size=16", "data.crop_size=16")
    program(CONFIGS / "autoencoder.yaml", *data, "train.steps=1", "train.device=cpu", "train.output_dir=run")
    assert predict("run", "photos") == "reconstructions/red.jpg.png\n"
    assert image.open(tmp_path / "reconstructions/red.jpg.png").size == (21, 18)
    assert "exists already" in predict("run", "photos/red.jpg", status=1)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_examples_over_a_ring_give_the_steps_of_one_rank(finetune, tmp_path, family):
    # LongRoPE's frequencies depend on the longest position, which only some ranks hold.
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0], "factor": 4.0}
    write_decoder(tmp_path / "base", family, rope_parameters=rope | {"original_max_position_embeddings": 16})
    write_run(tmp_path, {"pretrained": "base"})
    finetune("run.yaml", "train.output_dir=one")
    assert "3 ranks, by a ring" in finetune(*TUNING, "--gpus=3", "train.context_parallel=true").stdout
    assert losses_of(tmp_path / "run") == pytest.approx(losses_of(tmp_path / "one"), rel=1e-4)
