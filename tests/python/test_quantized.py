"""`model.quantize: nf4`: LoRA over 4-bit frozen weights."""

import functools
import json
import re

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tiny_families import DECODERS, saved
from tiny_runs import CLASSIFIER, losses_of, peak_memory, write_bert, write_rows
from tuning_runs import TUNING, exports_of, mean_loss, prepared_by, tokens_and_labels_in, write_decoder, write_run

NF4 = {"lora": {"rank": 2, "alpha": 7}, "quantize": "nf4"}


@pytest.fixture
def nf4(probe, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return functools.partial(probe, "nf4", tmp_path)


def test_the_weights_are_those_of_bitsandbytes_within_the_rounding_of_their_scales(nf4, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # bitsandbytes would compile its decoding.
    reference = pytest.importorskip("bitsandbytes.functional")
    torch.manual_seed(0)
    normal = torch.randn(300, 192)
    matrices = {"normal": normal.bfloat16(), "partial": normal[:35, :70].contiguous(), "heavy_tails": normal**3}
    ours = nf4(**matrices)
    for name, matrix in matrices.items():
        indices, plain = reference.quantize_4bit(matrix.float(), quant_type="nf4")
        assert torch.equal(ours[f"{name}.weight"].flatten(), indices.flatten()), name
        # With unrounded scales as the truth, ours are at least as close as their 8-bit ones.
        exact = reference.dequantize_4bit(indices, plain)
        theirs = reference.dequantize_4bit(
            *reference.quantize_4bit(matrix.float(), quant_type="nf4", compress_statistics=True)
        )
        assert (ours[name] - exact).abs().max() <= (theirs - exact).abs().max(), name
        assert (ours[name] - exact).norm() <= (theirs - exact).norm(), name


@pytest.mark.parametrize("family", [family for family in DECODERS if "," not in family])
def test_each_family_quantizes_the_matrices_of_its_blocks_and_no_other(probe, tmp_path, family):
    model = saved(hf.AutoModelForCausalLM, tmp_path, family, DECODERS[family])
    tokens = torch.randint(4, 70, (2, 9))
    ours = probe("quantized", tmp_path, tokens=tokens)
    for name, original in model.named_parameters():
        assert torch.equal(ours[f"merged.{name}"], original), name
        is_in_block = original.dim() == 2 and re.search(r"\.\d+\.(\w*attn|mlp)\.", name) is not None
        assert torch.equal(ours[name], original) != is_in_block, name
        assert (ours[name] - original).norm() <= 0.15 * original.norm(), name
        original.data = ours[name]
    torch.testing.assert_close(ours["logits"], model(tokens).logits, atol=1e-4, rtol=1e-4)


def decoded_copy(nf4, model):
    """Replaces the matrices of a Llama's or a GPT-2's blocks by their values in NF4, packed as Heddle packs them."""
    groups = {}
    for name, module in model.named_modules():
        if "lora_" in name or name.endswith("lm_head") or not isinstance(module, (torch.nn.Linear, hf.Conv1D)):
            continue
        packed = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        groups.setdefault(packed, []).append(
            module.weight.data.T if isinstance(module, hf.Conv1D) else module.weight.data
        )
    decoded = nf4(**{name: torch.cat(parts).contiguous() for name, parts in groups.items()})
    for name, parts in groups.items():
        for part, values in zip(parts, decoded[name].split([len(part) for part in parts]), strict=True):
            part.copy_(values)
    return model


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_run_trains_over_the_4_bit_weights_and_merges_into_the_originals(
    program, predict, nf4, tmp_path, family, device
):
    write_decoder(tmp_path / "base", family)
    write_run(tmp_path, {"pretrained": "base", **NF4}, device=device, precision="float32")
    program(*TUNING)
    losses = losses_of(tmp_path / "run")
    assert losses[-1] < losses[0] - 0.01
    examples = tokens_and_labels_in(prepared_by(program, tmp_path, "run.yaml") / "eval")
    adapted = decoded_copy(nf4, exports_of(tmp_path / "run", tmp_path / "base")[1])
    assert mean_loss(adapted.eval(), examples).item() == pytest.approx(losses[-1], abs=1e-4)
    merged, adapted = exports_of(tmp_path / "run", tmp_path / "base")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), atol=1e-6, rtol=0)
    assert "quantize" not in (tmp_path / "run/model/config.json").read_text()
    assert predict("run", "Thread", "--max-tokens=4")


def test_fresh_weights_resume_and_are_saved_as_the_function_that_was_trained(program, tmp_path, device):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"config": "base/config.json", **NF4}, device=device, deterministic=True, checkpoint_every=2)
    program(*TUNING)
    losses = losses_of(tmp_path / "run", "metrics.jsonl")
    (tmp_path / "run/checkpoints/step-4.safetensors").unlink()
    program(*TUNING, "train.resume=true")
    assert losses_of(tmp_path / "run", "metrics.jsonl") == losses
    program("run.yaml", "model={pretrained: run}", "train.steps=0", "train.output_dir=next")
    tolerance = 1e-5 if device == "cpu" else 2e-2
    assert losses_of(tmp_path / "next")[0] == pytest.approx(losses_of(tmp_path / "run")[-1], abs=tolerance)


def test_a_checkpoint_is_tied_to_the_format_and_to_the_scales(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", **NF4})
    program(*TUNING)
    checkpoint = load_file(tmp_path / "run/checkpoints/step-4.safetensors")
    assert all(".lora_" in name for name in checkpoint if name.startswith("model/"))
    assert "model.quantize has changed" in program(*TUNING, "train.resume=true", "model.quantize=null", status=1)

    weights = load_file(tmp_path / "base/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 2  # The indices stay the same.
    save_file(weights, tmp_path / "base/model.safetensors")
    assert "contract.scales is not the one" in program(*TUNING, "train.resume=true", status=1)


def test_two_ranks_take_the_steps_of_one(program, tmp_path):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", **NF4}, shard_optimizer=True)
    program(*TUNING)
    program("run.yaml", "--gpus=2", "train.batch_size=1", "train.output_dir=ranks")
    assert losses_of(tmp_path / "ranks") == pytest.approx(losses_of(tmp_path / "run"), abs=1e-4)
    torch.testing.assert_close(
        *(load_file(tmp_path / run / "model/model.safetensors") for run in ("ranks", "run")), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("kind", [hf.BertModel, hf.ModernBertForMaskedLM])
def test_a_classifiers_head_trains_beside_a_4_bit_encoder(program, tmp_path, kind):
    write_bert(tmp_path / "bert", kind, pad_token_id=0)
    write_rows(tmp_path / "rows.csv", ["a", "b"])
    program(*CLASSIFIER, "model.lora.rank=2", "model.quantize=nf4", "train.output_dir=run")
    merged, adapted = exports_of(tmp_path / "run", tmp_path / "bert", hf.AutoModelForSequenceClassification)
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), atol=1e-6, rtol=0)


def test_the_host_never_holds_the_model_in_16_bits(build, tmp_path, offline):
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 4}  # The sample at the run's end stops there.
    (tmp_path / "text.txt").write_text("Warp and weft. " * 20)

    environment = offline | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # Freed matrices leave the process, as large ones do.

    def peak_and_weights(layers):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers} | sizes))
        keys = ("model.config=config.json", "model.lora.rank=1", "model.quantize=nf4", "data.path=text.txt")
        brief = ("data.sequence_length=2", "train.steps=1", "train.batch_size=1", "train.eval_batches=1")
        command = (build / "heddle-finetune", "run.yaml", *keys, *brief, f"train.output_dir=run{layers}")
        return peak_memory(*command, cwd=tmp_path, env=environment), layers * 256 * (4 * 256 + 3 * 2048)

    (tmp_path / "run.yaml").write_text("train: {device: cpu}")
    (few_bytes, few_weights), (many_bytes, many_weights) = peak_and_weights(1), peak_and_weights(17)
    assert many_bytes - few_bytes < 1.5 * (many_weights - few_weights)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model.lora=null"], "needs model.lora"),
        (["model.quantize=int4"], "must be nf4"),
        (["model={config: base/config.json, lora: {rank: 2}, quantize: nf4, mlp_width: 25}"], "even number of columns"),
    ],
)
def test_what_cannot_be_quantized_is_refused(program, tmp_path, keys, cause):
    write_decoder(tmp_path / "base", "llama")
    write_run(tmp_path, {"pretrained": "base", **NF4})
    assert cause in program(*TUNING, *keys, status=1)
