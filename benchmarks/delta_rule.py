"""Times the gated delta rule. LibTorch has no such operator, so there is no peer."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from contests import Contest, normal
from measure import check, gpu_bytes, gpu_milliseconds, train

HEAD_SIZE = 128
MAX_ERROR = 0.008


class Row(NamedTuple):
    batch: int
    key_heads: int
    value_heads: int
    length: int
    goal_ms: float = float("inf")  # on an H100
    mean_length: int = 0  # of packed sequences


ROWS = {
    "4 sequences of 4,096, 32 value heads": Row(4, 16, 32, 4096, 1.6),
    "4 sequences of 4,096, 16 value heads": Row(4, 16, 16, 4096, 0.9),
    "1 sequence of 16,384, 32 value heads": Row(1, 16, 32, 16384, 2.0),
    "1 sequence of 16,384, 16 value heads": Row(1, 16, 16, 16384),
    "16,384 packed tokens, 600 on average, 32 value heads": Row(1, 16, 32, 16384, 1.7, 600),
}


def contest_of(row: Row) -> Contest:
    """The check is the same operator in float32, which does not run the kernels."""
    torch.manual_seed(0)
    tokens = (row.batch, row.length)
    heads = [normal(*tokens, count, HEAD_SIZE) for count in (row.key_heads, row.key_heads, row.value_heads)]
    rates = torch.logspace(-3, 0.5, row.value_heads)
    gates = [-rates * functional.softplus(torch.randn(*tokens, 1)), torch.rand(*tokens, row.value_heads)]
    bounds = None
    if row.mean_length:
        starts = (torch.rand(row.length) < 1 / row.mean_length).nonzero().flatten().tolist()
        bounds = torch.tensor([0, *starts, row.length], dtype=torch.int32)

    def rule(*inputs: Tensor, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.gated_delta_rule(*inputs, cu_seqlens=bounds)[0]
        return output

    return Contest([x.transpose(1, 2) for x in heads + gates], rule, peers={}, check=rule)


def table(only: str, repeats: int) -> Iterator[str]:
    torch.set_default_device("cuda")
    yield "| Case | Forward, ms | Forward and backward, ms | Peak MiB |\n|---|--:|--:|--:|"
    for name, row in ROWS.items():
        if only not in name:
            continue
        contest = contest_of(row)
        incoming = torch.randn_like(contest.inputs[2])
        check(contest, incoming, MAX_ERROR)
        steps = [partial(train, contest.ours, contest.inputs, gradient, 0.0) for gradient in (None, incoming)]
        forward, both = (statistics.median(gpu_milliseconds(step) for _ in range(repeats)) for step in steps)
        yield f"| {name} | {forward:.2f} | {both:.2f} | {gpu_bytes(steps[1]) / 2**20:,.0f} |"
        if both > row.goal_ms:
            print(f"Short of its goal of {row.goal_ms} ms on an H100: {name}", file=sys.stderr)
