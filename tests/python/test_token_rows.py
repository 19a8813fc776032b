"""Which tokens a language model's windows and packed rows hold, as their losses in `transformers` show."""

import random

import pytest
import torch
import transformers as hf
import yaml
from tokenizers import processors

from tiny_runs import BYTES, PRETRAINED, TEXT, losses_of
from tiny_tokenizers import byte_level, write_json_lines, write_model

# One step sees each of the rows, at the pretrained weights.
RUN = (*PRETRAINED, "model.pretrained=llama", "train.steps=1", "train.output_dir=run")


def write_llama(folder, leading, positions=512):
    tokenizer = byte_level()
    specials = [(token, tokenizer.token_to_id(token)) for token in leading]
    tokenizer.post_processor = processors.TemplateProcessing([*leading, "$A"], special_tokens=specials)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=positions, initializer_range=0.3, **sizes
    )
    model = hf.LlamaForCausalLM(config).eval()
    model.save_pretrained(write_model(folder, tokenizer))
    return model, tokenizer


def windows_of(opening, tokens, length):
    """Each window's tokens, and how many of them are not targets."""
    if not opening:
        return [(tokens[first : first + length + 1], 1) for first in range(0, len(tokens) - 1, length)]
    stride = length + 1 - len(opening)
    return [(opening + tokens[first : first + stride], len(opening)) for first in range(0, len(tokens), stride)]


@pytest.mark.parametrize("leading", [[], ["<s>"], ["<s>", "<|start|>"]], ids=len)
@pytest.mark.parametrize("name", ["text.txt", "rows.jsonl"])
def test_each_piece_of_a_text_starts_with_the_leading_tokens_and_no_token_is_lost(program, tmp_path, name, leading):
    model, tokenizer = write_llama(tmp_path / "llama", leading)
    text = TEXT[:150]
    (tmp_path / "text.txt").write_text(text)
    write_json_lines(tmp_path / "rows.jsonl", [{"text": text}])
    tokens = tokenizer.encode(text + "</s>" * (name == "rows.jsonl"), add_special_tokens=False).ids
    windows = windows_of([*map(tokenizer.token_to_id, leading)], tokens, 16)
    assert len(windows) > 2 and (len(windows[-1][0]) < 17 or name == "rows.jsonl")
    losses = [
        torch.nn.functional.cross_entropy(
            model(torch.tensor([ids])).logits[0, skipped - 1 : -1], torch.tensor(ids[skipped:]), reduction="none"
        )
        for ids, skipped in windows
    ]
    program(*RUN, f"data.path={name}", f"data.eval_path={name}", f"train.batch_size={len(windows)}")
    expected = pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    assert losses_of(tmp_path / "run")[0] == expected
    assert losses_of(tmp_path / "run", "metrics.jsonl")[0] == expected


@pytest.mark.parametrize(("positions", "length", "cut"), [(512, 320, 0), (200, 200, 1)])
def test_the_default_length_fits_the_examples_and_a_resumed_run_keeps_it(program, tmp_path, positions, length, cut):
    rows = [{"prompt": "a" * size, "completion": "b" * 100} for size in (1, 2, 3, 170)]
    write_json_lines(tmp_path / "rows.jsonl", rows)
    run = (*BYTES, "data={path: rows.jsonl}", f"model.positions={positions}", "train.output_dir=run")
    assert f"\n{cut} examples were cut at data.sequence_length = {length}" in program(*run)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"]["sequence_length"] == length
    write_json_lines(tmp_path / "rows.jsonl", rows[:3] + [{"prompt": "a" * 400, "completion": "b"}] * 2 + rows[3:])
    assert f"\n{cut + 2} examples were cut at data.sequence_length = {length}" in program(
        *run, "train.resume=true", "train.steps=3"
    )


@pytest.mark.gpu
def test_a_few_graphs_serve_rows_whose_numbers_of_targets_vary_widely(program, tmp_path):
    choose = random.Random(0)
    sizes = [int(2 ** choose.uniform(0, 11.9)) for _ in range(600)]
    write_json_lines(tmp_path / "rows.jsonl", [{"prompt": "a" * (4000 - n), "completion": "b" * n} for n in sizes])
    run = (*BYTES, "data={path: rows.jsonl}", "model.positions=4096", "model.attention.embed_dim=128")
    run += ("train.device=cuda", "train.batch_size=1", "train.steps=500", "train.learning_rate=0")
    assert "shapes" not in program(*run, "train.output_dir=graphs")
    program(*run, "train.output_dir=eager", "train.cuda_graph=false")
    graphs, eager = (losses_of(tmp_path / name, "metrics.jsonl") for name in ("graphs", "eager"))
    assert graphs == pytest.approx(eager, rel=1e-3)
