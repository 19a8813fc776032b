"""`top_k_layout` as an operator, and a learned gate for the blocks that it chooses."""

import pytest
import torch


def heads(device, length=70):
    return [torch.randn(2, count, length, 16, device=device, requires_grad=True) for count in (4, 2, 2)]


def test_it_keeps_the_blocks_that_torch_topk_does(heddle, device):
    query, key, _ = heads(device, 160)
    rows, columns = (tokens.double().unflatten(2, (10, 16)).mean(3) for tokens in (query, key))
    scores = rows @ columns.repeat_interleave(2, 1).mT
    expected = torch.zeros_like(scores, dtype=torch.bool).scatter(3, scores.topk(3).indices, True)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(heddle.top_k_layout(query, key, 16, 3), expected)


def test_opcheck_passes(heddle, device):
    torch.library.opcheck(heddle.top_k_layout.default, (*heads(device)[:2], 16, 2), {"is_causal": True})


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_it_works_under_compile_and_transforms(heddle, device):
    def loss(query, key, value):
        layout = heddle.top_k_layout(query, key, 16, 2, is_causal=True)
        return heddle.block_sparse_attention(query, key, value, layout, 16, is_causal=True).square().sum()

    compiled = torch.compile(loss, dynamic=True, fullgraph=True, backend="aot_eager")
    for length in (70, 100):
        inputs = heads(device, length)
        expected = torch.autograd.grad(loss(*inputs), inputs)
        torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), inputs), expected)
        torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss, (0, 1, 2)))(*inputs), expected)


def test_a_gate_for_each_block_learns_as_a_bias_does(heddle, device):
    query, key, value = heads(device, 96)
    gate = torch.randn(2, 4, 3, 3, device=device, requires_grad=True)
    layout = heddle.top_k_layout(query, key, 32, 2)
    score = "s + gate[b, h, i // 32, j // 32]"
    gated = heddle.block_sparse_attention(query, key, value, layout, 32, score=score, names=["gate"], tensors=[gate])
    bias = gate.masked_fill(~layout, -torch.inf).repeat_interleave(32, 2).repeat_interleave(32, 3)
    biased = heddle.attention(query, key, value, bias, enable_gqa=True, backend="reference")
    actual, expected = (torch.autograd.grad(output.sin().sum(), (query, gate)) for output in (gated, biased))
    torch.testing.assert_close((gated, *actual), (biased, *expected), atol=1e-4, rtol=1e-4)
