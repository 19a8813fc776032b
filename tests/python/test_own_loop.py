"""The short programs on whole models, in examples/own_loop."""

import math
import subprocess

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tuning_runs import write_decoder


@pytest.fixture
def example(build, tmp_path, offline):
    """Runs a program on the CPU, and returns its losses and its later lines."""

    def run(name, *arguments):
        command, environment = [build / "examples" / name, *arguments], offline | {"CUDA_VISIBLE_DEVICES": ""}
        lines = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
        losses = [float(line.split()[1]) for line in lines if line.startswith("loss")]
        return losses, lines[len(losses) :]

    return run


def test_the_short_program_saves_an_adapter_from_which_peft_generates_the_same(example, tmp_path):
    write_decoder(tmp_path / "base", "mistral")
    (tmp_path / "tokens.bin").write_bytes((torch.arange(999, dtype=torch.int32) % 9 + 1).numpy().tobytes())
    losses, [tokens] = example("heddle-own-loop", "base", "tokens.bin", "adapter")
    assert losses[-1] < losses[0]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert all(one.abs().sum() > 0 for name, one in model.named_parameters() if "lora_B" in name)
    theirs = model.generate(torch.tensor([[1, 2]]), max_new_tokens=16)[0, 2:]
    assert [*map(int, tokens.split()[1:])] == theirs.tolist()


def test_dpo_starts_at_ln_2_and_takes_the_steps_of_peft(example, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=64, target_modules="all-linear"))
    model.save_pretrained(tmp_path / "start")
    tokens, places = torch.randint(280, (4, 2, 12)).repeat(8, 1, 1), torch.arange(12)
    is_answer = (places >= 4) & (places < torch.randint(8, 13, (4, 2, 1)).repeat(8, 1, 1))
    save_file({"tokens": tokens, "is_answer": is_answer}, tmp_path / "pairs")
    ours, _ = example("heddle-dpo", "base", "pairs", "end", "start")

    def margins():
        texts, counts = tokens[:4].flatten(0, 1), is_answer[:4].flatten(0, 1)[:, 1:]
        losses = functional.cross_entropy(model(texts).logits[:, :-1].transpose(1, 2), texts[:, 1:], reduction="none")
        chosen, rejected = (losses * counts).sum(1).view(-1, 2).unbind(1)
        return rejected - chosen

    optimizer, theirs = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-4), []
    for _ in ours:
        with model.disable_adapter(), torch.no_grad():
            reference = margins()
        loss = -functional.logsigmoid(0.1 * (margins() - reference)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        theirs.append(loss.item())
    assert ours[0] == pytest.approx(math.log(2), abs=1e-6) and ours[-1] < ours[0] - 0.02
    assert ours == pytest.approx(theirs, abs=1e-4)
    saved = load_file(tmp_path / "end/adapter_model.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(model), atol=1e-5, rtol=0)
