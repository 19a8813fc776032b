"""A TransformerBlock under adaLN-Zero against the block of diffusers' DiT, with the same weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

diffusers = pytest.importorskip("diffusers")

WIDTH = 144
OPTIONS = {
    "attention": {"embed_dim": WIDTH, "num_heads": 2},
    "mlp": {"activation": "gelu_tanh"},
    "elementwise_affine": False,
    "eps": 1e-6,
}
THEIRS = {
    "attention.qkv": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attention.out": ("attn1.to_out.0",),
    "mlp.expand": ("ff.net.0.proj",),
    "mlp.contract": ("ff.net.2",),
}


def under_our_names(block, read):
    return {
        f"{ours}.{kind}": torch.cat([read(block.get_parameter(f"{name}.{kind}")) for name in names])
        for ours, names in THEIRS.items()
        for kind in ("weight", "bias")
    }


def evaluate(block, dtype, tokens, modulation, gradient):
    """The output and the gradients. The modulation stands in for what the block projects from its timestep."""
    block.to(dtype).zero_grad()
    tokens, modulation = (tensor.to(dtype, copy=True).requires_grad_() for tensor in (tokens, modulation))
    labels = torch.zeros(len(tokens), dtype=torch.long, device=tokens.device)
    with block.norm1.linear.register_forward_hook(lambda *_: modulation):
        output = block(tokens, timestep=labels, class_labels=labels)
    output.backward(gradient.to(dtype))
    results = {"output": output.detach(), "tokens": tokens.grad, "modulation": modulation.grad}
    return {name: value.double() for name, value in (results | under_our_names(block, lambda x: x.grad)).items()}


def test_dits_block_has_the_same_output_and_gradients(probe, tmp_path, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float64
    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=72, num_layers=1, norm_eps=1e-6)
    block = model.transformer_blocks[0].eval().to(dtype)
    shapes = {"tokens": (3, 50, WIDTH), "modulation": (3, 6 * WIDTH), "gradient": (3, 50, WIDTH)}
    inputs = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    save_file(under_our_names(block, torch.detach), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"device": device, "options": OPTIONS}))
    ours = probe("modulated_block", tmp_path, **inputs)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    theirs, exact = (evaluate(block.to(device), precision, **inputs) for precision in (dtype, torch.float64))
    assert ours.keys() == exact.keys()
    for name, expected in exact.items():
        error = (ours[name].to(device) - expected).abs().max()
        assert error <= 3 * (theirs[name] - expected).abs().max() + 1e-12 * expected.abs().max(), name
