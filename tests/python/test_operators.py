"""The dispatcher's view of the operators: schemas, autograd, fake tensors and tracing."""

import pytest
import torch


def calls(device):
    def leaf(*sizes):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        return torch.randn(sizes, device=device, dtype=dtype, requires_grad=True)

    heads = (leaf(2, 4, 9, 16), leaf(2, 4, 7, 16), leaf(2, 4, 7, 8))
    starts = torch.tensor([0, 3, 9], device=device, dtype=torch.int32)
    projection = (leaf(48, 16), leaf(48), 2)
    return {
        "attention": ((*heads, leaf(9, 7)), {"is_causal": True, "sinks": leaf(4)}),
        "attention_with_lse": (heads, {"window_left": 3}),
        "attention_with_weights": ((*heads, torch.rand(9, 7, device=device) < 0.8), {}),
        "packed_attention": ((leaf(9, 2, 8), leaf(9, 2, 8), leaf(9, 2, 8), starts, starts, 6, 6), {}),
        "block_sparse_attention": ((*heads, torch.ones(4, 1, 1, device=device, dtype=torch.int32), 16), {}),
        "spatial_attention": ((leaf(2, 16, 4, 6), leaf(2, 16, 7), leaf(2, 16, 7), 2, leaf(24, 7)), {}),
        "fused_attention": ((leaf(2, 5, 16), *projection), {"is_causal": True}),
        "fused_attention_with_layer_norm": ((leaf(2, 5, 16), leaf(16), leaf(16), *projection), {}),
        "softmax": ((leaf(2, 5, 7), leaf(5, 7), True), {"scale": 0.5}),
        "log_softmax": ((leaf(5, 7),), {}),
        "softmax_dropout": ((leaf(5, 7),), {}),
    }


@pytest.mark.parametrize("name", calls("cpu"))
def test_opcheck_passes(heddle, device, name):
    torch.library.opcheck(getattr(heddle, name).default, *calls(device)[name])


def test_the_profiler_sees_the_operator(heddle):
    x = torch.randn(1, 1, 4, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        heddle.attention(x, x, x)
    assert "heddle::attention" in {event.name for event in profile.events()}


def test_a_bad_call_is_a_value_error(heddle):
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(ValueError, match="attention: dropout_p must be in"):
        heddle.attention(x, x, x, dropout_p=2.0)
