"""Reads the linear layers of torch, `transformers` and peft as the tensors that Heddle's operators take."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from heddle.acceleration.replacement import (
    Module,
    UnsupportedError,
    compute_type,
    noise,
    or_else,
    require,
    require_floats,
    require_operands,
    require_plain,
    require_same,
    stand_in,
)
from heddle.functions import fused_linear


class Linear(NamedTuple):
    weight: Tensor  # [N, E]
    bias: Tensor | None
    lora_a: Tensor | None = None  # [R, E]
    lora_b: Tensor | None = None  # [N, R], times LoRA's scale
    lora_dropout: float = 0.0

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.lora_a, self.lora_b

    def __call__(self, hidden: Tensor) -> Tensor:
        require_operands(hidden, *self.tensors)
        weight, bias, lora_a, lora_b, dropout = self
        return fused_linear(hidden, weight, bias, lora_down=lora_a, lora_up=lora_b, lora_dropout_p=dropout)


def has_lora(layer: nn.Module) -> bool:
    """Whether the class is peft's plain LoRA layer. Those for quantized weights are other classes."""
    return type(layer).__name__ == "Linear" and type(layer).__module__ == "peft.tuners.lora.layer"


def dropout_rate(layer: nn.Module) -> float:
    require(type(layer) in (nn.Dropout, nn.Identity), "its dropout is of an unknown kind")
    require_plain(layer)
    return layer.p if isinstance(layer, nn.Dropout) and layer.training else 0.0


def read_base(layer: Any) -> Linear:
    if type(layer) not in (nn.Linear, Conv1D):
        raise UnsupportedError(f"one of its layers is a {type(layer).__module__}.{type(layer).__name__}")
    require_plain(layer)
    weight, bias = layer.weight, layer.bias
    require_floats(weight, bias)
    return Linear(weight.t() if type(layer) is Conv1D else weight, bias)


def read_lora(layer: Any) -> Linear:
    base = read_base(layer.base_layer)
    require(not (layer.disable_adapters and layer.merged), "peft has yet to unmerge its adapter")
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or layer.merged or not names:
        return base
    name, *others = names
    require(not others, "it has several active adapters")
    require(name not in layer.lora_variant, "its adapter is a variant of LoRA, such as DoRA")
    a, b, dropout = read_base(layer.lora_A[name]), read_base(layer.lora_B[name]), dropout_rate(layer.lora_dropout[name])
    require(a.bias is None and b.bias is None and dropout < 1, "its adapter has a bias, or drops everything")
    return Linear(base.weight, base.bias, a.weight, b.weight * layer.scaling[name], dropout)


@functools.cache
def lora_passes_check() -> bool:
    """Adapters may be added after `accelerate`, so peft's layer is checked when the first one is met."""
    import peft

    def arguments() -> tuple[nn.Module, Tensor]:
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["0"], init_lora_weights=False)
        layers = nn.Sequential(nn.Linear(8, 8))
        peft.inject_adapter_in_model(config, layers)
        return layers[0].float(), noise(4, 8)

    try:
        require_same(lambda layer, hidden: read_lora(layer)(hidden), lambda layer, hidden: layer(hidden), arguments)
    except UnsupportedError:
        return False
    return True


def read(layer: nn.Module) -> Linear:
    if not has_lora(layer):
        return read_base(layer)
    require_plain(layer)
    require(lora_passes_check(), "the results of peft's LoRA layer differ from Heddle's")
    return read_lora(layer)


def joined(first: Linear, second: Linear, hidden: Tensor) -> Linear:
    """Returns one layer whose output is the two layers' side by side. Neither may have dropout."""
    # The copy of the weights is saved for the backward pass, in place of two activations.
    require(hidden.shape[:-1].numel() >= hidden.shape[-1], "there are too few tokens to pay for a copy of the weights")
    is_alike = all((one is None) == (other is None) for one, other in zip(first.tensors, second.tensors, strict=True))
    require(is_alike, "only one of two layers has a bias or an adapter")

    def stacked(*parts: Any) -> Tensor:
        return torch.cat([part.to(compute_type(hidden)) for part in parts])

    layer = Linear(
        stacked(first.weight, second.weight), None if first.bias is None else stacked(first.bias, second.bias)
    )
    if first.lora_a is None:
        return layer
    return layer._replace(
        lora_a=stacked(first.lora_a, second.lora_a), lora_b=torch.block_diag(first.lora_b, second.lora_b)
    )


def project(layer: nn.Module, hidden: Tensor) -> Tensor:
    return read(layer)(hidden)


def with_fused_lora(module: Module) -> Module:
    """Returns a stand-in whose LoRA layers add their updates inside the GEMM."""
    layers = {name: layer for name, layer in module.named_children() if has_lora(layer)}
    fused = {name: or_else(functools.partial(project, layer), layer) for name, layer in layers.items()}
    return stand_in(module, **fused) if fused else module
