"""Runs with train.precision: float8. A GPU gets a model that is wide enough to gain from it."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tiny_runs import CONFIGS, TEXT, losses_of


@pytest.fixture
def run(program, tmp_path, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("does not apply: this card has no FP8")
    (tmp_path / "text.txt").write_text(TEXT * 20)
    sizes = ["train.batch_size=4"]
    if device == "cpu":
        sizes += ["model.attention.embed_dim=32", "model.mlp_width=48", "data.sequence_length=32"]
    common = ["model.layers=1", "data.path=text.txt", "train.warmup_steps=0", "train.eval_batches=1", "train.steps=6"]
    common += [*sizes, f"train.device={device}", "train.deterministic=true", "train.accumulation_steps=2"]

    def train(name, *settings):
        assert "Saved to" in program(CONFIGS / "float8.yaml", *common, *settings, f"train.output_dir={name}")
        return losses_of(tmp_path / name, "metrics.jsonl")

    return train


def test_a_run_follows_bfloat16_saves_what_it_would_and_resumes_in_it(run, tmp_path):
    losses, expected = run("float8"), run("bfloat16", "train.precision=bfloat16")
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.03)
    assert losses[-1] < losses[0]
    assert run("eager", "train.cuda_graph=false") == pytest.approx(losses, rel=1e-3)
    # Evaluation is in bfloat16.
    assert losses_of(tmp_path / "float8")[0] == losses_of(tmp_path / "bfloat16")[0]
    for file in ("model/model.safetensors", "checkpoints/step-6.safetensors"):
        ours, theirs = (load_file(tmp_path / name / file) for name in ("float8", "bfloat16"))
        assert {key: (one.dtype, one.shape) for key, one in ours.items()} == {
            key: (one.dtype, one.shape) for key, one in theirs.items()
        }
    for name, other in [("float8", "bfloat16"), ("bfloat16", "float8")]:
        before = losses_of(tmp_path / name, "metrics.jsonl")
        after = run(name, f"train.precision={other}", "train.resume=true", "train.steps=8")
        assert (len(after), after[:6]) == (8, before)


@pytest.mark.parametrize("frozen", [[], ["model.lora.rank=4"], ["model.lora.rank=4", "model.quantize=nf4"]], ids=len)
def test_packed_rows_of_any_length_follow_bfloat16(run, tmp_path, frozen):
    rows = (json.dumps({"text": TEXT[number : (3 * number) % 23 + number + 5]}) for number in range(900))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    settings = [*frozen, "data.path=rows.jsonl", "data.sequence_length=333", "train.steps=3"]
    losses, expected = run("float8", *settings), run("bfloat16", *settings, "train.precision=bfloat16")
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.03)
