"""Compares the quantized backends with float64, on random inputs and on distilgpt2's activations."""

import argparse
import pydoc_data.topics
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

Inputs = list[Tensor]  # Q, K and V
MODEL = "distilbert/distilgpt2"
TOKENS = 512
BACKENDS = ("sage", "sage_fp16", "flash")


def model_activations() -> list[Inputs]:
    """Each layer's, on a page of Python's language reference."""
    import transformers

    model = transformers.GPT2Model.from_pretrained(MODEL).eval()
    layers: list[Inputs] = []

    def record(_module: object, _inputs: object, packed: Tensor) -> None:
        layers.append([*packed.bfloat16().unflatten(2, (3, model.config.n_head, -1)).permute(2, 0, 3, 1, 4)])

    for block in model.h:
        block.attn.c_attn.register_forward_hook(record)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with torch.no_grad():
        model(**tokenizer(pydoc_data.topics.topics["types"], max_length=TOKENS, truncation=True, return_tensors="pt"))
    return layers


def random_cases() -> dict[str, Inputs]:
    q, k, v = torch.randn(3, 1, 4, 2048, 128, dtype=torch.bfloat16)
    nonzero = torch.ones(2048, 128, dtype=torch.bfloat16)
    nonzero[512:768] = nonzero[:, 8:24] = 0
    return {
        "normal values": [q, k, v],
        "keys with offsets of 30 standard deviations": [q, k + 30 * torch.randn_like(k[:, :, :1]), v],
        "channels and blocks of zeros": [q * nonzero, k * nonzero, v * nonzero],
    }


def results(backend: str, dtype: torch.dtype, inputs: Inputs, causal: bool) -> list[Tensor]:
    leaves = [x.to("cuda", dtype).requires_grad_() for x in inputs]
    output = torch.ops.heddle.attention(*leaves, is_causal=causal, backend=backend)
    torch.manual_seed(1)
    gradients = torch.autograd.grad(output, leaves, torch.randn(output.shape, dtype=torch.bfloat16).to(output))
    return [x.detach().double().flatten() for x in (output, *gradients)]


def table_row(name: str, inputs: Inputs, causal: bool) -> str:
    run = partial(results, inputs=inputs, causal=causal)
    exact = run("reference", torch.float64)
    ours = {backend: run(backend, torch.bfloat16) for backend in BACKENDS}

    def cell(pairs: list[tuple[Tensor, Tensor]]) -> str:
        cosine = min(float(a @ b / a.norm() / b.norm()) for a, b in pairs)
        return f"{cosine:.5f}, {max(abs(float(a.norm() / b.norm()) - 1) for a, b in pairs):.2%}"

    outputs = [cell([(ours[backend][0], exact[0])]) for backend in BACKENDS]
    return f"| {name} | {' | '.join(outputs)} | {cell([*zip(ours['sage'][1:], exact[1:], strict=True)])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, default=Path(__file__).parents[1] / "build/libheddle.so")
    parser.add_argument("--activations", type=Path, help="a file that holds them, for a GPU machine without the hub")
    arguments = parser.parse_args()
    saved = arguments.activations
    layers = torch.load(saved) if saved and saved.exists() else model_activations()
    if saved and not saved.exists():
        torch.save(layers, saved)
    if not torch.cuda.is_available():
        parser.error("the comparison needs a Hopper GPU")
    torch.ops.load_library(arguments.library)
    torch.manual_seed(0)
    print("| Inputs | `sage` | `sage_fp16` | `flash` | The worst gradient of `sage` |\n|---|--:|--:|--:|--:|")
    for name, inputs in random_cases().items():
        print(table_row(name, inputs, causal=False))
    for number, inputs in enumerate(layers):
        print(table_row(f"distilgpt2, layer {number}", inputs, causal=True))


if __name__ == "__main__":
    main()
