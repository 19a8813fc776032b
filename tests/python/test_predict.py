"""heddle-predict uses the function that a run has trained, and reports failure."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

from tiny_runs import BYTES, PRETRAINED, TEXT, write_bert, write_gpt2

RELEASED = Path(__file__).parents[1] / "release/0.2.0/runs"
PROMPT = ("Thread", "--max-tokens=8")


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "new.txt").write_text("wool\nred silk\n")


@pytest.fixture
def start(build, tmp_path, offline):
    """Starts the program with a folder of its own for temporary files."""
    (tmp_path / "tmp").mkdir()

    def run(*arguments, stdout=None):
        environment = offline | {"TMPDIR": tmp_path / "tmp"}
        command = [build / "heddle-predict", *arguments, "--device=cpu"]
        return subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True
        )

    return run


def test_a_runs_folder_stands_for_the_runs_model_whatever_else_it_holds(program, predict, tmp_path):
    write_gpt2(tmp_path / "base")
    untrained = predict("base", *PROMPT)
    program(*PRETRAINED, "model.pretrained=base", "train.output_dir=base", "train.learning_rate=0.5")
    trained = predict("base/model", *PROMPT)
    assert predict("base", *PROMPT) == trained != untrained
    shutil.rmtree(tmp_path / "base/model")
    assert "its run has not finished" in predict("base", *PROMPT, status=1)


def test_the_users_own_config_json_is_not_taken_for_the_models(predict, tmp_path):
    shutil.copytree(RELEASED / "bytes", tmp_path / "run")
    (tmp_path / "run/config.json").write_text('{"project": "mine"}')
    assert predict("run", "a") == predict("run/model", "a")


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_that_went_on_and_stopped_is_refused_until_it_is_finished(program, predict, tmp_path, is_released):
    if is_released:
        shutil.copytree(RELEASED, tmp_path, symlinks=True, dirs_exist_ok=True)
    else:
        program(*BYTES, "train.output_dir=bytes")
    # The first line of output finds the pipe closed, which stops the run after a step.
    more = ("bytes/config.yaml", "train.resume=true", "train.steps=99", "train.eval_every=1")
    reader, writer = os.pipe()
    os.close(reader)
    program(*more, status=128 + signal.SIGPIPE, preexec_fn=lambda: os.dup2(writer, 1))
    os.close(writer)
    refusal = predict("bytes", "a", status=1)
    assert "since its model was saved" in refusal
    if not is_released:
        assert "since its model was saved" in program(*BYTES, "model.pretrained=bytes", status=1)
    program(*refusal.split("`")[1].split()[1:])
    predict("bytes", "a")


def test_the_model_that_an_unfinished_run_started_from_is_not_the_runs(program, predict, tmp_path):
    program(*BYTES, "train.output_dir=run")
    shutil.copytree(tmp_path / "run/model", tmp_path / "first")
    program(*BYTES, "model.pretrained=run", "train.output_dir=run", "train.overwrite=true")
    shutil.copytree(tmp_path / "first", tmp_path / "run/model", dirs_exist_ok=True)
    assert "since its model was saved" in predict("run", "a", status=1)


@pytest.mark.parametrize(
    ("run", "given"), [("bytes", "a"), ("classification", "new.txt"), ("autoencoder", RELEASED / "images")]
)
def test_a_full_disk_is_an_error(start, tmp_path, run, given):
    with Path("/dev/full").open("w") as full, start(RELEASED / run, given, stdout=full) as process:
        assert "cannot write to standard output: No space left" in process.stderr.read()
    assert process.returncode == 1 and not any((tmp_path / "tmp").iterdir())


def test_a_closed_pipe_is_an_error_and_leaves_no_files(start, tmp_path):
    with start(RELEASED / "classification", "new.txt", stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert "cannot write to standard output" in process.stderr.read()
    assert process.returncode == 1 and not any((tmp_path / "tmp").iterdir())


def test_a_killed_program_leaves_no_files(start, tmp_path):
    os.mkfifo(tmp_path / "slow.txt")
    # Opening the pipe waits for Python to read it.
    with start(RELEASED / "classification", "slow.txt") as process, (tmp_path / "slow.txt").open("w"):
        assert any((tmp_path / "tmp").iterdir())
        process.kill()
        process.communicate()
    assert not any((tmp_path / "tmp").iterdir())


def test_each_image_gets_a_file_of_its_own(predict, tmp_path):
    (tmp_path / "photos").mkdir()
    widths = {"a.jpg": 4, "a.jpg.png": 6, "a.jpg.png.png": 8}
    for name, width in widths.items():
        Image.new("RGB", (width, 4)).save(tmp_path / "photos" / name)
    files = predict(RELEASED / "autoencoder", "photos").split()
    assert [Image.open(tmp_path / file).width for file in files] == [*widths.values()]


def test_an_image_past_the_limit_is_refused_before_any_is_written(predict, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "photos/a.jpg")
    Image.new("RGB", (4000, 3000)).save(tmp_path / "photos/b.jpg")
    refusal = predict(RELEASED / "autoencoder", "photos", status=1)
    assert "b.jpg has 4000 x 3000 pixels" in refusal and "is 524,288" in refusal
    assert not (tmp_path / "reconstructions").exists()


@pytest.mark.parametrize(("kind", "outputs"), [(None, 1), ("regression", 2), ("multi_label_classification", 3)])
def test_a_head_gives_the_values_that_transformers_gives(predict, tmp_path, kind, outputs):
    write_bert(
        tmp_path / "bert",
        hf.BertForSequenceClassification,
        num_labels=outputs,
        problem_type=kind,
        initializer_range=1.0,
    )
    line = json.loads(predict("bert", "new.txt").splitlines()[0])
    logits = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "bert")(torch.tensor([[2, 5, 3]])).logits[
        0
    ]
    ours = [line["value"]] if kind is None else [*line["values" if kind == "regression" else "probabilities"].values()]
    assert ours == pytest.approx((logits.sigmoid() if outputs == 3 else logits).tolist(), abs=1e-4)


def test_greedy_text_follows_the_generation_config(predict, tmp_path):
    write_gpt2(tmp_path / "gpt2")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "gpt2/tokenizer.json"))
    others = [token for token in range(280) if not tokenizer.decode([token]).strip().encode().isalnum()]
    hf.GenerationConfig(repetition_penalty=5.0, suppress_tokens=others).save_pretrained(tmp_path / "gpt2")
    model, prompt = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2"),
        torch.tensor([tokenizer.encode("Thread")]),
    )
    penalized, plain = (
        tokenizer.decode(model.generate(prompt, max_new_tokens=8, **changes)[0, prompt.size(1) :]) + "\n"
        for changes in ({}, {"repetition_penalty": 1.0})
    )
    assert predict("gpt2", *PROMPT) == penalized != plain


def test_greedy_text_under_bigbird_does_not_depend_on_its_length(program, predict):
    sparse = "model.sparse={pattern: {type: bigbird, num_sliding_window_blocks: 1}}"
    program(
        *BYTES, sparse, "data.sequence_length=128", "train.steps=40", "train.learning_rate=0.03", "train.output_dir=run"
    )
    short, long = (predict("run", TEXT[:50], f"--max-tokens={count}") for count in (28, 78))
    assert long.startswith(short[:-1])


def test_a_file_of_prompts_gets_the_texts_of_transformers_in_its_order(predict, tmp_path):
    write_gpt2(tmp_path / "gpt2", initializer_range=1.0, n_positions=16)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "gpt2/tokenizer.json"))
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2")
    model.generation_config.suppress_tokens = [*range(len(tokenizer), 280)]  # The tokenizer lacks these.
    prompts = ["Thread 1 crosses thread", "wool", "Thread 6"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    lines = predict("gpt2", "--prompts=prompts.txt", "--batch-size=2", "--max-tokens=6").split("\n")[:-1]
    for prompt, line in zip(prompts, lines, strict=True):
        tokens = tokenizer.encode(prompt)
        text = tokenizer.decode(model.generate(torch.tensor([tokens]), max_new_tokens=6)[0, len(tokens) :])
        assert json.loads(line) == {"prompt": prompt, "completion": text, "finish_reason": "length"}
    (tmp_path / "prompts.txt").write_text(f"wool\n{'silk ' * 9}")
    assert "prompts.txt:2: the prompt has" in predict("gpt2", "--prompts=prompts.txt", status=1)
    assert "usage" in predict("gpt2", "wool", "--prompts=prompts.txt", status=2)


def test_a_billion_layers_are_refused(predict, tmp_path):
    file = shutil.copytree(RELEASED / "llama", tmp_path / "llama") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 10**9}))
    assert "num_hidden_layers" in predict("llama", "a", status=1)
