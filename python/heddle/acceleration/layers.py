"""The replacements for norms and MLPs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heddle.acceleration import linear
from heddle.acceleration.replacement import (
    Function,
    UnsupportedError,
    noise,
    or_else,
    require,
    require_floats,
    require_operands,
    require_plain,
    require_same,
    stand_in,
)
from heddle.functions import fused_layer_norm, fused_mlp, fused_rms_norm


def only_input(arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> Tensor:
    require(len(arguments) == 1 and not keywords, "it is called with other arguments than one tensor")
    return arguments[0]


def check_norm(ours: Function, own: Function, norm: nn.Module) -> None:
    weight = getattr(norm, "weight", None)
    if weight is None or weight.dim() != 1:
        raise UnsupportedError("it has no vector of weights")
    require_floats(weight)

    # The second row is so small that epsilon matters.
    def arguments() -> tuple[nn.Module, Tensor]:
        weights = {name: noise(len(weight)) for name, _ in norm.named_parameters()}
        return stand_in(norm, **weights), torch.stack([noise(len(weight)), 1e-3 * noise(len(weight))])

    require_same(functools.partial(ours, own), own, arguments)


@dataclass(frozen=True)
class RmsNorm:
    zero_centered: bool
    subject = "norm"

    def check(self, own: Function, norm: Any) -> None:
        check_norm(self.forward, own, norm)

    def forward(self, _own: Function, norm: Any, /, *arguments: Any, **keywords: Any) -> Tensor:
        hidden = only_input(arguments, keywords)
        require_operands(hidden, norm.weight)
        eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
        return fused_rms_norm(hidden, norm.weight, eps, zero_centered=self.zero_centered)


@dataclass(frozen=True)
class LayerNorm:
    subject = "norm"

    def check(self, own: Function, norm: Any) -> None:
        check_norm(self.forward, own, norm)

    def forward(self, _own: Function, norm: Any, /, *arguments: Any, **keywords: Any) -> Tensor:
        hidden = only_input(arguments, keywords)
        require_operands(hidden, norm.weight, norm.bias)
        is_widened = hidden.dtype != torch.float32 and torch.is_autocast_enabled(hidden.device.type)
        require(not is_widened, "autocast gives its result in float32, which may be the residual stream")
        bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        return fused_layer_norm(hidden, norm.weight, bias, norm.eps)


class Layout(NamedTuple):
    """The names of an MLP's children."""

    expand: tuple[str, ...]  # one layer, or the gate projection and the up projection
    contract: str
    activation: str
    gated: bool
    inner_dropout: str | None = None
    output_dropout: str | None = None


LAYOUTS = {
    frozenset(name for name in (*layout.expand, *layout[1:]) if isinstance(name, str)): layout
    for layout in (
        Layout(("gate_proj", "up_proj"), "down_proj", "act_fn", gated=True),
        Layout(("gate_up_proj",), "down_proj", "activation_fn", gated=True),  # Phi-3
        Layout(("Wi",), "Wo", "act", gated=True, inner_dropout="drop"),  # ModernBERT
        Layout(("c_fc",), "c_proj", "act", gated=False, output_dropout="dropout"),  # GPT-2
        Layout(("lin1",), "lin2", "activation", gated=False, output_dropout="dropout"),  # DistilBERT
    )
}
ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
}


def layout_of(mlp: nn.Module) -> Layout:
    if (layout := LAYOUTS.get(frozenset(mlp._modules))) is None:
        raise UnsupportedError("its layers are not the usual ones")
    return layout


def whole_mlp(mlp: nn.Module, hidden: Tensor) -> Tensor:
    layout = layout_of(mlp)
    activation = getattr(mlp, layout.activation)
    require(type(activation).__name__ in ACTIVATIONS, "Heddle does not have its activation")
    require_plain(activation)
    if layout.inner_dropout:
        require(linear.dropout_rate(getattr(mlp, layout.inner_dropout)) == 0, "it has dropout between its layers")
    *parts, contract = (linear.read(getattr(mlp, name)) for name in (*layout.expand, layout.contract))
    for layer in (*parts, contract):
        require(layer.lora_dropout == 0, "each of its adapters draws a dropout mask of its own")
        require_operands(hidden, *layer.tensors)
    expand = parts[0] if len(parts) == 1 else linear.joined(parts[0], parts[1], hidden)
    output = fused_mlp(
        hidden,
        expand.weight,
        expand.bias,
        contract.weight,
        contract.bias,
        activation=ACTIVATIONS[type(activation).__name__],
        gated=layout.gated,
        expand_lora_down=expand.lora_a,
        expand_lora_up=expand.lora_b,
        contract_lora_down=contract.lora_a,
        contract_lora_up=contract.lora_b,
    )
    return getattr(mlp, layout.output_dropout)(output) if layout.output_dropout else output


@dataclass(frozen=True)
class Mlp:
    subject = "MLP"

    def check(self, own: Function, mlp: Any) -> None:
        layout = layout_of(mlp)
        for name in (*layout.expand, layout.contract):
            linear.read(getattr(mlp, name))

        def arguments() -> tuple[nn.Module, Tensor]:
            rows = (24 if layout.gated else 12) // len(layout.expand)
            layers: dict[str, nn.Module] = {name: nn.Linear(8, rows).float() for name in layout.expand}
            layers[layout.contract] = nn.Linear(12, 8).float()
            if layout.output_dropout:
                layers[layout.output_dropout] = nn.Dropout()
            return stand_in(mlp, **layers), 3 * noise(1, 8, 8)

        require_same(whole_mlp, own, arguments)

    def forward(self, own: Function, mlp: Any, /, *arguments: Any, **keywords: Any) -> Any:
        def by_layers(mlp: nn.Module, hidden: Tensor) -> Any:
            return own(linear.with_fused_lora(mlp), hidden)

        return or_else(whole_mlp, by_layers)(mlp, only_input(arguments, keywords))
