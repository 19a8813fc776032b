"""SpatialAttention against the attention block of diffusers' autoencoder, with the same weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

diffusers = pytest.importorskip("diffusers")
processors = pytest.importorskip("diffusers.models.attention_processor")

PREFIX = "decoder.mid_block.attentions.0"
THEIRS = ("group_norm", "to_q", "to_k", "to_v", "to_out.0")
NAMINGS = {
    "diffusers": THEIRS,
    "original": ("norm", "q", "k", "v", "proj_out"),
    "early diffusers": ("group_norm", "query", "key", "value", "proj_attn"),
}


def checkpoint_of(block, naming):
    tensors = {"decoder.conv_in.bias": torch.zeros(4)}
    for name, renamed in zip(THEIRS, NAMINGS[naming], strict=True):
        for kind, tensor in block.get_submodule(name).state_dict().items():
            is_convolution = naming == "original" and tensor.dim() == 2
            tensors[f"{PREFIX}.{renamed}.{kind}"] = tensor[..., None, None] if is_convolution else tensor
    return tensors


def evaluate(block, dtype, image, gradient, context=None):
    """The output and the gradients, under our names."""
    block.to(dtype).zero_grad()
    image = image.to(dtype, copy=True).requires_grad_()
    output = block(image, None if context is None else context.to(dtype).mT)
    output.backward(gradient.to(dtype))
    joined = {"qkv": THEIRS[1:4]} if context is None else {"q": THEIRS[1:2], "kv": THEIRS[2:4]}
    results = {"output": output.detach(), "image": image.grad}
    for ours, names in {"norm": THEIRS[:1], "out": THEIRS[4:], **joined}.items():
        for kind in ("weight", "bias"):
            results[f"{ours}.{kind}"] = torch.cat([block.get_parameter(f"{name}.{kind}").grad for name in names])
    return {name: tensor.double() for name, tensor in results.items()}


@pytest.fixture
def compare(probe, tmp_path, device):
    def run(block, naming, options, **inputs):
        dtype = torch.bfloat16 if device == "cuda" else torch.float64
        for parameter in block.group_norm.parameters():
            torch.nn.init.normal_(parameter)
        inputs = {name: tensor.to(dtype) for name, tensor in inputs.items()}
        save_file(checkpoint_of(block.to(dtype), naming), tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"device": device, "prefix": PREFIX, "options": options}))
        ours = probe("spatial", tmp_path, **inputs)
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        theirs, exact = (evaluate(block.to(device), precision, **inputs) for precision in (dtype, torch.float64))
        assert ours.keys() == exact.keys()
        for name, expected in exact.items():
            error = (ours[name].to(device).view_as(expected) - expected).abs().max()
            assert error <= 3 * (theirs[name] - expected).abs().max() + 1e-12 * expected.abs().max(), name

    return run


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_autoencoders_block_has_the_same_output_and_gradients(compare, naming):
    block = diffusers.AutoencoderKL(block_out_channels=(512,)).get_submodule(PREFIX)
    compare(block, naming, {"channels": 512}, image=torch.randn(2, 512, 12, 14), gradient=torch.randn(2, 512, 12, 14))


def test_heads_and_a_context_do_too(compare):
    settings = {"bias": True, "norm_num_groups": 32, "eps": 1e-6, "residual_connection": True}
    block = processors.Attention(128, cross_attention_dim=24, heads=2, **settings)
    inputs = {
        "image": torch.randn(2, 128, 5, 7),
        "gradient": torch.randn(2, 128, 5, 7),
        "context": torch.randn(2, 24, 9),
    }
    compare(block, "diffusers", {"channels": 128, "num_heads": 2, "context_channels": 24}, **inputs)
