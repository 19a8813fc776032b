"""A run's plan for its memory: what `--plan` prints, what is refused, and that no plan changes a loss."""

import json
import re

import pytest

from tiny_runs import BYTES, CLASSIFIER, CONFIGS, ON_TEXT, TEXT, losses_of, write_bert, write_rows
from tiny_tokenizers import byte_level, write_json_lines, write_model

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
QWEN_7B = LLAMA_8B | {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
}


def figure(text, pattern):
    return float(re.search(pattern.replace("#", r" *([\d.]+) GiB"), text)[1])


@pytest.fixture
def plan(program, tmp_path):
    """Plans the shipped config for a model of which there is nothing but its config.json."""

    def run(*settings, model=LLAMA_8B, status=0):
        (tmp_path / "base").mkdir(exist_ok=True)
        (tmp_path / "base/config.json").write_text(json.dumps(model))
        return program(CONFIGS / "qwen_7b_qlora.yaml", "model.pretrained=base", *settings, "--plan", status=status)

    return run


def test_the_shipped_config_fits_a_card_of_12_gb(plan):
    printed = plan("train.memory_gib=11", model=QWEN_7B)
    assert 10.5 < figure(printed, "Memory:#") <= 11 and "recomputes" in printed
    # The blocks have 6.53 billion weights of 4.13 bits, beside two tables in bfloat16 and the adapters.
    assert figure(printed, "weights#") == pytest.approx(3.14 + 2.03 + 0.15, abs=0.1)


def test_a_plan_does_no_more_than_it_takes_to_fit(plan):
    model = LLAMA_8B | {"num_hidden_layers": 8}
    settings = ("model.quantize=null", "data.sequence_length=8192")
    roomy = plan(*settings, "train.memory_gib=80", model=model)
    assert "nothing is recomputed" in roomy
    # A block saves 62 bytes for each token and channel: two float32 sums, their norms, Q, K, V, attention's output and
    # the MLP's hidden tensor. The loss adds a chunk of logits, and the backward pass that tensor's gradient.
    assert 8 * 31 / 32 < figure(roomy, "CUDA's own#") < 8 * 31 / 32 + 3
    for lack, means in [(0.3, ["norms"]), (3, ["norms", "projections"]), (7, ["norms", "projections", "offloads"])]:
        limit = figure(roomy, "Memory:#") - lack
        printed = plan(*settings, f"train.memory_gib={limit}", model=model).splitlines()[0]
        assert re.findall("norms|projections|attention|offloads", printed) == means
        assert limit - 0.6 < figure(printed, "Memory:#") <= limit + 0.05


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["model.quantize=null", "train.memory_gib=12"], "GiB; set model.quantize=nf4, or take a smaller"),
        (["model.quantize=null", "model.lora=null", "train.memory_gib=24"], "GiB; set model.lora, or take a smaller"),
        (["train.memory_gib=8", "train.batch_size=16"], "GiB; lower train.batch_size (and raise"),
        (["train.memory_gib=12", "train.activation_checkpointing=false"], "set train.activation_checkpointing=auto"),
        (["train.memory_gib=0"], "train.memory_gib: must be positive"),
        (["train.activation_checkpointing=some"], "must be auto, true or false"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_keys_to_change(plan, settings, advice):
    assert advice in plan(*settings, status=1)


def test_the_rows_of_new_tokens_are_planned_without_the_weights(plan, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
    write_model(tmp_path / "base", byte_level(), chat_template=template)  # Its file of weights is empty.
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    write_json_lines(tmp_path / "chats.jsonl", [{"messages": turns}] * 2)

    def gibibytes(ends, *settings):
        model = LLAMA_8B | {"num_hidden_layers": 1, "eos_token_id": ends}
        return figure(plan("train.memory_gib=80", "data.sequence_length=128", *settings, model=model), "Memory:#")

    # The output layer's copy and its gradient take 0.98 GiB each, in bfloat16.
    stopping = gibibytes([1, 6], "data.path=chats.jsonl")
    assert gibibytes([1], "data.path=chats.jsonl") > stopping + 1.9
    (tmp_path / "text.txt").write_text(TEXT)
    assert gibibytes([2], "data.path=text.txt") == stopping  # The tokenizer's end token is new, but no text has it.


def test_what_the_host_cannot_hold_is_refused(plan):
    # The input of each block has 256 GiB.
    printed = plan(
        "train.memory_gib=2700", "train.batch_size=4096", model=LLAMA_8B | {"num_hidden_layers": 6}, status=1
    )
    assert "offloading to the host needs at least" in printed and "lower train.batch_size" in printed


def test_offloading_takes_the_gpus_memory_for_page_tables(plan):
    def beside_the_weights(layers):
        model = LLAMA_8B | {"num_hidden_layers": layers}
        printed = plan("train.memory_gib=2000", "train.batch_size=4096", model=model, status=1)
        return figure(printed, "at least#") - figure(printed, "memory,#")

    # Each block offloads its input of 256 GiB, and each 4 KiB of pinned memory takes 8 bytes.
    assert beside_the_weights(10) - beside_the_weights(6) == pytest.approx(4 * 256 / 512, abs=0.2)


def test_a_classifier_and_an_autoencoder_are_planned_too(program, tmp_path):
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    assert "nothing is recomputed" in program(*CLASSIFIER, "train.device=auto", "train.memory_gib=2", "--plan")
    images = (CONFIGS / "autoencoder_512.yaml", "train.batch_size=256", "--plan")
    whole = figure(program(*images, "train.memory_gib=1000"), "Memory:#")
    assert "recomputes" in program(*images, f"train.memory_gib={whole * 0.9}")


@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
def test_recomputing_changes_no_loss_under_dropout(program, tmp_path, device, precision):
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | sizes | {"intermediate_size": 128, "vocab_size": 256}))
    model = {"config": "config.json", "dropout": 0.1, "attention": {"dropout": 0.1}}
    (tmp_path / "run.yaml").write_text(json.dumps({"model": model}))
    run = ("run.yaml", *ON_TEXT, "train.accumulation_steps=2")
    run += (f"train.device={device}", f"train.precision={precision}", "train.deterministic=true", "train.steps=3")
    program(*run, "train.output_dir=saved")
    assert "of attention" in program(*run, "train.activation_checkpointing=true", "train.output_dir=recomputed")
    assert losses_of(tmp_path / "recomputed", "metrics.jsonl") == losses_of(tmp_path / "saved", "metrics.jsonl")


@pytest.mark.gpu
def test_a_run_that_offloads_packed_rows_resumes_without_its_limit(program, tmp_path):
    rows = ({"prompt": "Thread " * (n % 50 + 1), "completion": f"crosses {n}. " * 20} for n in range(2000))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = {"num_hidden_layers": 24, "hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | sizes | {"vocab_size": 512}))
    model = {"config": "config.json", "dropout": 0.1, "quantize": "nf4", "lora": {"rank": 8, "dropout": 0.1}}
    data = {"path": "rows.jsonl", "tokenizer": "bytes", "sequence_length": 4096}
    train = {"steps": 4, "batch_size": 4, "eval_batches": 1, "deterministic": True, "checkpoint_every": 2}
    (tmp_path / "run.yaml").write_text(json.dumps({"model": model, "data": data, "train": train}))
    printed = program("run.yaml", "train.output_dir=free")
    assert "nothing is recomputed" in printed, f"the GPU may be out of memory: {printed}"
    assert "offloads" in program("run.yaml", "train.memory_gib=2", "train.output_dir=tight")
    expected = losses_of(tmp_path / "free", "metrics.jsonl")
    assert losses_of(tmp_path / "tight", "metrics.jsonl") == pytest.approx(expected, rel=1e-4)
    (tmp_path / "tight/checkpoints/step-4.safetensors").unlink()
    program("run.yaml", "train.resume=true", "train.output_dir=tight")
    assert losses_of(tmp_path / "tight", "metrics.jsonl") == pytest.approx(expected, rel=1e-4)


def test_no_plan_is_made_for_more_positions_than_the_model_has(plan, program, tmp_path):
    assert "but the model has 64 positions" in plan(model=LLAMA_8B | {"max_position_embeddings": 64}, status=1)
    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", "ab")
    assert "but the model has 512 positions" in program(*CLASSIFIER, "data.sequence_length=513", "--plan", status=1)


def test_a_plan_refuses_what_its_run_would(program, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    program(*BYTES, "model.lora={rank: 2}", "train.output_dir=run")
    for settings, cause in (
        (("train.merge=false",), "train.merge=false needs model.lora"),
        (("train.context_parallel=true", "data.sequence_length=17", "--gpus=2"), "to be a multiple of"),
        (("model.vocab_size=100", "data.sequence_length=null"), "but model.vocab_size is 100"),
        (("train.initial_weights=run/adapter", "model.lora={rank: 4}"), "needs LoRA with rank 2"),
        (("model.pretrained=run/checkpoints/step-2.safetensors", "model.layers=2"), "was trained with 1"),
    ):
        assert cause in program(*BYTES, *settings, "--plan", status=1)

    write_bert(tmp_path / "bert")
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    write_rows(tmp_path / "scored.csv", ["a", "c"])
    assert "labels that the training data lacks" in program(
        *CLASSIFIER, "data.eval_path=scored.csv", "--plan", status=1
    )
