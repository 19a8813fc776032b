"""Every operator works with the rest of PyTorch: fake tensors, checkpointing, torch.func and torch.compile."""

from functools import partial

import pytest
import torch
from torch.fx.experimental import _config as shapes_config
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

SHARED = ["dropout_p", "is_causal", "scale", "backend", "bottom_right", "window_left", "window_right", "softcap"]
SHARED += ["key_lengths", "alibi_slopes", "sinks"]


def calls(device, grow=0, dtype=None):
    """Each operator's arguments and keywords. Every size that is no option rises with `grow`."""
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)

    def leaf(*sizes):
        return (torch.randn(sizes, device=device, dtype=dtype) / 2).requires_grad_()

    batch, queries, keys, size, width = 3 + grow, 19 + (9 * grow), 23 + (17 * grow), 16 + (8 * grow), 24 + (4 * grow)
    heads = (leaf(batch, 2, queries, size), leaf(batch, 2, keys, size), leaf(batch, 2, keys, size + 32))
    layout = torch.ones(2, -(-queries // 16), -(-keys // 16), device=device, dtype=torch.int32)
    tokens = [leaf(queries + 5 + grow, 2, size) for _ in range(3)]
    starts = torch.tensor([0, *range(5, 6 + grow), queries + 5 + grow], device=device, dtype=torch.int32)
    maps = (leaf(batch, 2 * size, 5 + grow, 7), leaf(batch, 2 * size, keys), leaf(batch, 2 * size, keys))
    inputs, projection = leaf(batch, queries, width), (leaf(6 * size, width), leaf(6 * size), 2)
    packed = len(tokens[0])
    gates = [(sign * torch.rand(1, 4, packed, device=device, dtype=dtype)).requires_grad_() for sign in (-1, 1)]
    angles = torch.randn(queries, 4 + grow, device=device)
    return {
        "attention": ((*heads, leaf(queries, keys)), {"is_causal": True, "sinks": leaf(2)}),
        "custom_attention": (heads, {"score": "s * tanh(1 + j / key_length)", "keep": "j != i + 1"}),
        "attention_with_lse": (heads, {"window_left": 3}),
        "attention_with_weights": ((*heads, torch.rand(queries, keys, device=device) < 0.8), {}),
        "packed_attention": ((*tokens, starts, starts, queries + 1, queries + 2), {}),
        "block_sparse_attention": ((*heads, layout, 16), {"window_right": 9}),
        "spatial_attention": ((*maps, 2, leaf(7 * (5 + grow), keys)), {}),
        "fused_attention": ((inputs, *projection), {"is_causal": True, "sinks": leaf(2), "softcap": 2.0}),
        "fused_attention_with_layer_norm": ((inputs, leaf(width), leaf(width), *projection), {}),
        "fused_layer_norm": ((inputs, leaf(width), leaf(width)), {}),
        "fused_rms_norm": ((inputs, leaf(width)), {"zero_centered": True}),
        "apply_rotary": ((heads[0], angles.cos(), angles.sin(), True), {"norm_weight": leaf(size)}),
        "fused_linear": ((inputs, *projection[:2]), {"lora_down": leaf(4, width), "lora_up": leaf(6 * size, 4)}),
        "fused_mlp": ((inputs, *projection[:2], leaf(width, 3 * size), None), {"activation": "silu", "gated": True}),
        "fused_norm": ((inputs, leaf(width)), {"scale": leaf(batch, width), "shift": leaf(batch, 1, width)}),
        "fused_residual_norm": (
            (inputs, leaf(*inputs.shape), None),
            {"norm_type": "rms", "scale": leaf(batch, width), "gate": leaf(batch, width)},
        ),
        "linear_cross_entropy": ((inputs, leaf(keys, width), torch.randint(9, (batch, queries), device=device)), {}),
        "gated_delta_rule": (
            (leaf(1, 2, packed, size), leaf(1, 2, packed, size), leaf(1, 4, packed, size + 8), *gates),
            {"cu_seqlens": starts, "initial_state": leaf(len(starts) - 1, 4, size, size + 8)},
        ),
        "softmax": ((leaf(batch, queries, keys), leaf(queries, keys), True), {"scale": 0.5}),
        "log_softmax": ((leaf(queries, keys),), {}),
        "softmax_dropout": ((leaf(queries, keys),), {}),
    }


def is_leaf(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def total(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum(output.double().sin().sum() for output in outputs if output.is_floating_point())


def as_loss(operator, arguments, keywords):
    """A scalar function of the tensors that have a gradient, and those tensors."""

    def loss(*leaves):
        rest = iter(leaves)
        given = [next(rest) if is_leaf(value) else value for value in arguments]
        return total(operator(*given, **{k: next(rest) if is_leaf(v) else v for k, v in keywords.items()}))

    return loss, [value for value in (*arguments, *keywords.values()) if is_leaf(value)]


def gradients(loss, leaves):
    return torch.autograd.grad(loss(*leaves), leaves)


def under_checkpoint(policy, loss, leaves):
    contexts = partial(create_selective_checkpoint_contexts, lambda _, operator, *args, **kwargs: policy(operator))
    return gradients(partial(checkpoint, loss, use_reentrant=False, context_fn=contexts), leaves)


def saving_heddle(operator):
    return CheckpointPolicy.MUST_SAVE if operator.namespace == "heddle" else CheckpointPolicy.PREFER_RECOMPUTE


def saving_the_rest(operator):
    return CheckpointPolicy.PREFER_RECOMPUTE if operator.namespace == "heddle" else CheckpointPolicy.MUST_SAVE


def by_func_grad(loss, leaves):
    return torch.func.grad(loss, tuple(range(len(leaves))))(*leaves)


def by_vmap_of_grad(loss, leaves):
    pairs = [torch.stack([torch.zeros_like(leaf), leaf]) for leaf in leaves]
    return [both[1] for both in torch.func.vmap(lambda *one: by_func_grad(loss, one))(*pairs)]


def by_grad_of_vmap(loss, leaves):
    return by_func_grad(lambda *one: torch.func.vmap(loss)(*(leaf[None] for leaf in one)).sum(), leaves)


MODES = {
    "checkpoint saving heddle": partial(under_checkpoint, saving_heddle),
    "checkpoint saving the rest": partial(under_checkpoint, saving_the_rest),
    "func.grad": by_func_grad,
    "func.jacrev": lambda loss, leaves: torch.func.jacrev(loss, tuple(range(len(leaves))))(*leaves),
    "func.vmap of grad": by_vmap_of_grad,
    "func.grad of vmap": by_grad_of_vmap,
}


def assert_same(actual, expected):
    """Only the order of the sums of dQ may differ."""
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one, other, **({"atol": 1e-3, "rtol": 1 / 128} if one.is_cuda else {}))


def test_every_public_operator_is_tested(heddle):
    names = [name.removeprefix("heddle::") for name in torch._C._dispatch_get_all_op_names() if "heddle::" in name]
    without_gradient = {"top_k_layout"}  # test_top_k.py has it.
    assert {name for name in names if not name.startswith("_")} == set(calls("cpu")) | without_gradient


@pytest.mark.parametrize("name", [name for name in calls("cpu") if "attention" in name])
def test_every_attention_operator_takes_the_shared_options(heddle, name):
    keywords = {argument.name for argument in getattr(heddle, name).default._schema.arguments}
    assert set(SHARED) - keywords == ({"key_lengths"} if name == "packed_attention" else set())


@pytest.mark.parametrize("name", calls("cpu"))
def test_opcheck_passes(heddle, device, name):
    torch.library.opcheck(getattr(heddle, name).default, *calls(device)[name])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", calls("cpu"))
def test_each_way_to_differentiate_gives_autograds_gradients(heddle, device, name, mode):
    loss, leaves = as_loss(getattr(heddle, name), *calls(device)[name])
    assert_same(MODES[mode](loss, leaves), gradients(loss, leaves))


@pytest.mark.parametrize("name", calls("cpu"))
def test_forward_mode_and_nested_transforms_work(heddle, device, name):
    loss, leaves = as_loss(getattr(heddle, name), *calls(device, dtype=torch.float64)[name])
    tangents = tuple(map(torch.randn_like, leaves))

    def slope(gradient):
        return sum((part * tangent).sum() for part, tangent in zip(gradient, tangents, strict=True))

    first = slope(torch.autograd.grad(loss(*leaves), leaves, create_graph=True))
    second = torch.autograd.grad(first, leaves)
    torch.testing.assert_close(torch.func.jvp(loss, tuple(leaves), tangents)[1], first)
    torch.testing.assert_close(by_func_grad(lambda *x: slope(by_func_grad(loss, x)), leaves), second)
    torch.testing.assert_close(torch.autograd.grad(slope(by_func_grad(loss, leaves)), leaves), second)


@pytest.mark.parametrize("name", calls("cpu"))
def test_one_compiled_graph_serves_every_size(heddle, device, name):
    operator = getattr(heddle, name)
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: operator(*a, **k), dynamic=True, fullgraph=True, backend="aot_eager")
    # Dynamo would otherwise tie sizes together that are equal by chance in the first call.
    with torch._dynamo.config.patch(recompile_limit=1), shapes_config.patch(use_duck_shape=False):
        for grow in range(1, 10):
            call = calls(device, grow)[name]
            assert_same(gradients(*as_loss(compiled, *call)), gradients(*as_loss(operator, *call)))


@pytest.mark.parametrize("mode", [mode for mode in MODES if "vmap" not in mode])
def test_dropout_is_drawn_once_for_both_passes(heddle, device, mode):
    arguments, keywords = calls(device)["attention"]
    loss, leaves = as_loss(heddle.attention, arguments, keywords | {"dropout_p": 0.5})
    torch.manual_seed(1)
    expected = gradients(loss, leaves)
    torch.manual_seed(1)
    assert_same(MODES[mode](loss, leaves), expected)


DROPPING = {
    "attention": lambda run, x: run(x, x, x, None, 0.5),
    "softmax_dropout": lambda run, x: run(x, dropout_p=0.5)[0],
    "fused_linear": lambda run, x: run(x, x[0, 0], lora_down=x[0, 0], lora_up=x[0, 1], lora_dropout_p=0.5),
    "fused_residual_norm": lambda run, x: run(x, x, x[0, 0, 0], x[0, 0, 1], 0.5)[0],
}


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_follows_the_randomness_of_vmap(heddle, device, name):
    twins = torch.randn(1, 2, 8, 8, device=device).repeat(2, 1, 1, 1, 1)

    def mapped(randomness):
        return torch.func.vmap(partial(DROPPING[name], getattr(heddle, name)), randomness=randomness)(twins)

    assert torch.equal(*mapped("same")) and not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


def test_a_checkpoint_that_saves_attention_gives_the_known_gradient(heddle):
    q, k, v = (torch.tensor(rows).view(1, 1, 2, 1).requires_grad_() for rows in ([1.0, 2.0], [0.0, 1.0], [1.0, 3.0]))
    (dq,) = under_checkpoint(saving_heddle, lambda q: heddle.attention(q, k, v).sum(), [q])
    assert dq.flatten().tolist() == pytest.approx([0.3932, 0.2100], abs=1e-4)


def test_a_mask_gets_its_gradient_from_outside_a_transform(heddle, device):
    (q, k, v, mask), _ = calls(device)["attention"]
    _, loss = torch.func.grad_and_value(lambda q, mask: total(heddle.attention(q, k, v, mask)))(q, mask)
    expected = torch.autograd.grad(total(heddle.attention(q, k, v, mask)), mask)
    torch.testing.assert_close(torch.autograd.grad(loss, mask), expected, atol=1e-3, rtol=1 / 128)


def test_the_profiler_sees_the_operator(heddle):
    x = torch.randn(1, 1, 4, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        heddle.attention(x, x, x)
    assert {"heddle::attention", "heddle::_attention_forward"} <= {event.name for event in profile.events()}


def test_a_bad_call_is_a_value_error(heddle):
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(ValueError, match="attention: dropout_p must be in"):
        heddle.attention(x, x, x, dropout_p=2.0)
