"""Expressions mean what they mean in Python, and the manual's recipes do what they say."""

import json
import math
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers.models.t5.modeling_t5 import T5Attention

import heddle
from conftest import ROOT

PAGE = (ROOT / "docs/expressions.md").read_text()
RECIPES = dict(re.findall(r"### (.*)\n(?:.*\n)*?```yaml\n([^`]*)```", PAGE))
FUNCTIONS = {name: getattr(math, name) for name in ("floor", "exp", "log", "log1p", "sqrt", "tanh")}


@pytest.mark.parametrize(
    "text",
    [
        "-2 ** 2 + 2 ** -1 + 2 ** 3 ** 0 - -i",
        "(i - 3) // 2 + (i - 3) % -4 + 7 // -(i + 1) + (i - 3) % 2",
        "i / 4 + (i - 2.5) // 1.5 + (i - 2.5) % -1.5 + floor(-i / 2)",
        "10 - i - 2 + 24 / 3 / 2 + 2 * i % 3 * 2",
        "(1 < i <= 3) + (i != 2 == 2) + (not i > 1) + (i >= 4) * 3 + True",
        "(i and 5) + (i - 1 or 0.5) + (i > 3 or i == 1 and False) + (not i)",
        "min(i, 3, 2.5) + max(i, 2) + abs(2 - i) + 1e-1 + .5 + 3.",
        "exp(i / 9) + log(i + 1) + log1p(i) + sqrt(i) + tanh(i) + (i + 0.5) ** 0.3",
    ],
)
def test_an_expression_has_pythons_value(text):
    # Beside a second key whose score is 0, the first key's probability is the sigmoid of its own.
    zeros, values = torch.zeros(6, 1, dtype=torch.double), torch.tensor([[1.0], [0.0]], dtype=torch.double)
    output = heddle.custom_attention(zeros, zeros[:2], values, score=f"where(j == 0, ({text}) / 8, 0)")
    assert (8 * output.logit()).flatten().tolist() == pytest.approx([eval(text, FUNCTIONS, {"i": i}) for i in range(6)])


def recipe_cases(device, batch=2, heads=3, length=160):
    """Each recipe's tensors, and the mask that it stands for."""
    i, j = torch.arange(length, device=device)[:, None], torch.arange(length, device=device)
    table = torch.randn(32, heads, device=device, requires_grad=True)
    prefix = torch.tensor([5, 70], device=device)
    document = (torch.rand(batch, length, device=device) < 0.05).cumsum(1)
    gates = torch.randn(batch, heads, length, device=device, requires_grad=True)
    decay = torch.nn.functional.logsigmoid(gates + 4).cumsum(2)
    pixels = torch.cartesian_prod(*(torch.arange(size, device=device) for size in (length // 16, 16))).float()
    return {
        "T5's relative buckets": (
            {"table": table},
            table[T5Attention._relative_position_bucket(j - i)].permute(2, 0, 1),
        ),
        "Prefix LM": ({"prefix": prefix}, (j <= i) | (j < prefix.view(-1, 1, 1, 1))),
        "Documents": ({"document": document}, (document[:, None, :, None] == document[:, None, None]).tril()),
        "Neighbourhoods": ({}, torch.cdist(pixels, pixels, p=math.inf) <= 2),
        "Forgetting gates": ({"decay": decay}, (decay[..., None] - decay[..., None, :]).masked_fill(j > i, -math.inf)),
    }


@pytest.mark.parametrize("title", recipe_cases("cpu"))
def test_a_recipe_equals_its_dense_mask(device, title):
    assert RECIPES.keys() == recipe_cases("cpu").keys()
    tensors, mask = recipe_cases(device)[title]
    heads = torch.randn(3, 2, 3, 160, 8, device=device, requires_grad=True)
    leaves = [heads, *(tensor for tensor in tensors.values() if tensor.requires_grad)]
    given = yaml.safe_load(RECIPES[title]) | {"names": [*tensors], "tensors": [*tensors.values()]}

    def with_gradients(output):
        return [output, *torch.autograd.grad(output.sin().sum(), leaves, retain_graph=True)]

    theirs = with_gradients(heddle.attention(*heads, mask, backend="reference"))
    for backend in ["auto", "flash"] if heads.is_cuda else ["auto"]:
        ours = with_gradients(heddle.custom_attention(*heads, **given, backend=backend))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_one_compiled_graph_serves_every_size_of_a_learned_table(device):
    def loss(heads, table):
        return (
            heddle.custom_attention(*heads, score="s + table[h, i - j]", names=["table"], tensors=[table]).sin().sum()
        )

    torch.compiler.reset()
    compiled = torch.compile(loss, dynamic=True, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (5, 6, 9):
            shapes = (3, 2, 4, 7 + size, 8), (4, size)
            leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
            torch.testing.assert_close(*(torch.autograd.grad(one(*leaves), leaves) for one in (compiled, loss)))


def test_the_shipped_config_learns_its_table_and_its_model_keeps_it(finetune, tmp_path, device):
    config = ROOT / "configs/relative_table.yaml"
    finetune(config, f"train.device={device}", "train.steps=20", "train.batch_size=4", "train.output_dir=first")
    finetune(
        config,
        f"train.device={device}",
        "train.steps=1",
        "train.batch_size=4",
        "train.output_dir=second",
        "model={pretrained: first/model}",
    )
    first, second = (
        [json.loads(line)["loss"] for line in (tmp_path / run / "held_out.jsonl").open()] for run in ("first", "second")
    )
    assert first[1] < first[0] - 1 and second[0] == pytest.approx(first[1], rel=1e-5)
    saved = load_file(tmp_path / "first/checkpoints/step-20.safetensors")
    assert saved["model/blocks.0.attention.tensor_table"].abs().min() > 0
