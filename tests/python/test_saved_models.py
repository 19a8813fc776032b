"""What a run saves loads in `transformers` and peft as the function that it trained, or does not load."""

import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tiny_runs import BYTES, CLASSIFIER, TEXT, config_of, losses_of, write_bert, write_rows
from tiny_tokenizers import write_json_lines
from tuning_runs import (
    TUNING,
    assert_gives_last_loss,
    assert_heddle_goes_on,
    exports_of,
    mean_loss,
    prepared_by,
    tokens_and_labels_in,
    write_decoder,
    write_run,
)

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = {"role": "user", "content": "Thread 1?"}


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("family", "target"), [("llama", "k_proj"), ("gpt2", "c_fc")])
def test_adapters_over_16_bit_copies_are_merged_into_the_originals(probe, tmp_path, family, target):
    write_decoder(tmp_path, family)
    change_json(tmp_path / "config.json", lora_targets=[target])
    merged = probe("merged", tmp_path, value=torch.tensor(0.125))
    originals = load_file(tmp_path / "model.safetensors")
    assert merged.keys() == originals.keys()
    for name, weight in originals.items():
        assert torch.equal(merged[name], weight + (0.125**2 if name.endswith(f"{target}.weight") else 0)), name


@pytest.mark.gpu
def test_a_lora_run_on_a_gpu_saves_the_original_weights(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 2, "targets": ["q_proj"]}}, device="cuda")
    program(*TUNING)
    merged, adapted = exports_of(tmp_path / "run", tmp_path / "base")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("family", "attention"), [("llama", {"window_left": 1}), ("qwen3", {"rotary": None}), ("gpt2", {"alibi": True})]
)
def test_a_model_that_transformers_cannot_compute_loads_only_in_heddle(program, tmp_path, family, attention):
    write_decoder(tmp_path / "base", family)
    write_run(tmp_path, {"pretrained": "base", "attention": attention})
    assert "only Heddle loads" in program(*TUNING)
    own_class = type(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    for kind in (hf.AutoModelForCausalLM, own_class):
        with pytest.raises(ValueError, match="heddle"):
            kind.from_pretrained(tmp_path / "run/model")
    assert_heddle_goes_on(program, tmp_path)


def test_the_library_reads_a_folders_own_settings(probe, tmp_path):
    write_decoder(tmp_path, "mistral", sliding_window=2)
    tokens = torch.arange(9)[None]
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits
    change_json(tmp_path / "config.json", sliding_window=None, heddle={"model": {"attention": {"window_left": 1}}})
    torch.testing.assert_close(
        probe("language_model", tmp_path, tokens=tokens, targets=tokens.clone())["logits"], expected
    )


def test_an_adapter_for_another_theta_is_refused_and_its_merged_model_loads(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 2}, "attention": {"rotary": {"theta": 3}}})
    assert "peft refuses the adapter" in program(*TUNING)
    with pytest.raises((KeyError, ValueError), match="HEDDLE_LORA"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert_gives_last_loss(program, tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"))


def test_settings_that_leave_the_function_alone_seal_nothing(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    attention = {"scale": 1 / 8**0.5, "dropout": 0.1, "backend": "reference"}
    write_run(tmp_path, {"pretrained": "base", "lora": {}, "positions": 4096, "dropout": 0.1, "attention": attention})
    program(*TUNING)
    assert_gives_last_loss(program, tmp_path, *exports_of(tmp_path / "run", tmp_path / "base"))


def test_sizes_under_their_generic_names_do_not_outlive_a_change(program, tmp_path):
    write_decoder(tmp_path / "base", "gpt2")
    change_json(tmp_path / "base/config.json", num_attention_heads=2)
    write_run(tmp_path, {"config": "base", "attention": {"num_heads": 4}})
    program(*TUNING)
    assert hf.AutoConfig.from_pretrained(tmp_path / "run/model").n_head == 4


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_sinks_and_tables_start_at_zero_on_a_pretrained_model_and_train(program, tmp_path, lora):
    write_decoder(tmp_path / "base", "llama")
    attention = {"sinks": True, "score": "s + table[h, i - j]", "tensors": {"table": [4, 8]}}
    write_run(tmp_path, {"pretrained": "base", "lora": lora, "attention": attention}, steps=1, learning_rate=0.01)
    program(*TUNING)
    weights = load_file(tmp_path / "run/model/model.safetensors")
    for name in ("sinks", "tensor_table"):  # AdamW's first step has the length of the learning rate.
        assert weights[f"model.layers.1.self_attn.{name}"].abs().max().item() == pytest.approx(0.01, rel=0.01)
    assert_heddle_goes_on(program, tmp_path)


@pytest.mark.parametrize(("family", "lora"), [("llama", {"rank": 2}), ("gpt2", None)])
def test_a_tied_model_with_another_head_is_untied_as_in_transformers(program, tmp_path, family, lora):
    write_decoder(tmp_path / "base", family, tie_word_embeddings=True)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights["lm_head.weight"] = torch.randn(280, 16 if family == "llama" else 8)
    save_file(weights, tmp_path / "base/model.safetensors")
    write_run(tmp_path, {"pretrained": "base", "lora": lora})
    program(*TUNING)
    examples = tokens_and_labels_in(prepared_by(program, tmp_path, "run.yaml") / "eval")
    first = mean_loss(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), examples).item()
    assert losses_of(tmp_path / "run")[0] == pytest.approx(first, abs=1e-4)
    assert config_of(tmp_path / "run")["tie_word_embeddings"] is False
    assert_gives_last_loss(program, tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"))
    assert_heddle_goes_on(program, tmp_path)


def write_base_for_chats(tmp_path, tied, device="cpu"):
    """The model ends its texts with token 0, and has never seen 1, 2 and 3, whose rows are all the same."""
    base = tmp_path / "base"
    write_decoder(base, "llama", tie_word_embeddings=tied)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|unused|>"]
    tokenizer.train_from_iterator([TEXT], vocab_size=280, special_tokens=special, show_progress=False)
    saved = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token=special[0])
    saved.chat_template = {"default": CHATML, "tool_use": "Tools! " + CHATML}
    saved.save_pretrained(base)
    weights = load_file(base / "model.safetensors")
    for table in (weight for weight in weights.values() if weight.size(0) == 280):
        table *= 2 / table.norm(dim=1, keepdim=True)  # A short frozen row could never have the highest logit.
        table[1:4] = table[3].clone()
    save_file(weights, base / "model.safetensors")
    train = {"steps": 60, "learning_rate": 0.03, "checkpoint_every": 50, "device": device, "deterministic": True}
    write_run(tmp_path, {"pretrained": "base", "lora": {"rank": 4}}, **train)
    for name in ("rows.jsonl", "eval.jsonl"):
        write_json_lines(tmp_path / name, [{"messages": [QUESTION, {"role": "assistant", "content": "Thread"}]}])


def answer_of(model, run):
    tokenizer = hf.AutoTokenizer.from_pretrained(run / "model")
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].size(1) :])


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_base_model_learns_to_end_its_turn_under_lora(program, tmp_path, tied):
    write_base_for_chats(tmp_path, tied)
    assert "has not learned the tokens 1, 2," in program(*TUNING)
    merged, adapted = exports_of(tmp_path / "run", tmp_path / "base")
    assert_gives_last_loss(program, tmp_path, merged, adapted)
    assert merged.generation_config.eos_token_id == [0, 2]
    assert answer_of(merged, tmp_path / "run") == "Thread<|im_end|>"
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template["tool_use"].startswith("Tools!")

    unbroken = losses_of(tmp_path / "run", "metrics.jsonl")
    (tmp_path / "run/checkpoints/step-60.safetensors").unlink()
    program(*TUNING, "train.resume=true")
    assert losses_of(tmp_path / "run", "metrics.jsonl") == unbroken


@pytest.mark.gpu
def test_a_base_model_learns_to_end_its_turn_on_a_gpu(program, tmp_path):
    write_base_for_chats(tmp_path, tied=False, device="cuda")
    program(*TUNING, "train.deterministic=false")
    assert answer_of(exports_of(tmp_path / "run", tmp_path / "base")[0], tmp_path / "run") == "Thread<|im_end|>"


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3_text"])
def test_a_trained_tokenizer_gives_its_ids_under_auto_tokenizer(program, tmp_path, family):
    write_decoder(tmp_path / "base", family, pad_token_id=0)
    write_run(tmp_path, {"config": "base"}, steps=0)
    write_json_lines(tmp_path / "rows.jsonl", [{"text": f"Thread 1234 crosses {n}."} for n in range(20)])
    program(*TUNING, "data.tokenizer=bpe")
    text = "Thread 1234 crosses e\u0301 <|endoftext|> <bos>!"
    trained = tokenizers.Tokenizer.from_file(str(tmp_path / "run/model/tokenizer.json"))
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "run/model")(text).input_ids == trained.encode(text).ids
    assert config_of(tmp_path / "run")["pad_token_id"] is None


def test_a_model_of_bytes_gets_no_other_tokenizer(program, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    program(*BYTES, "train.output_dir=run")
    with pytest.raises(ValueError, match="tokenizer"):
        hf.AutoTokenizer.from_pretrained(tmp_path / "run/model")


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_classifiers_adapter_loads_in_pefts_auto_class(program, tmp_path, family):
    write_bert(tmp_path / "bert")
    sizes = {"vocab_size": 10, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    widths = {"hidden_dim" if family == "distilbert" else "intermediate_size": 8, "initializer_range": 0.5}
    hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **sizes, **widths)).save_pretrained(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["a", "b", "c"])
    program(*CLASSIFIER, "model.lora.rank=2", "train.learning_rate=0.05", "train.output_dir=run")
    merged = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "run/adapter", num_labels=3)
    tokens = torch.tensor([[2, 8, 6, 3]])
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits)


def test_a_run_with_its_users_own_config_json_stands_for_its_model(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base"})
    program(*TUNING)
    shutil.copy(tmp_path / "base/config.json", tmp_path / "run")
    assert_heddle_goes_on(program, tmp_path)
