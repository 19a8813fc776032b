"""Heddle's attention, and the replacement for the layers around it.

Those layers differ by family and by release of `transformers`, so each keeps its own code. Only a function that the
code calls, the rotation or the gated delta rule, is exchanged, and in a copy that no other model runs.
"""

import functools
import inspect
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from heddle.acceleration.linear import with_fused_lora
from heddle.acceleration.replacement import Function, noise, or_else, require, require_operands, require_same
from heddle.functions import apply_rotary, gated_delta_rule
from heddle.huggingface import attend

STANDARD_IMPLEMENTATIONS = ("heddle", "eager", "sdpa", "flash_attention_", "flex_attention")

# Whether a rotary table's two halves are equal. The answer waits for the GPU, so the layers share it.
has_equal_halves = WeakIdKeyDictionary()


def use_heddle_attention(model: PreTrainedModel, source: ModuleType) -> None:
    """Takes the Python module that defines the model's family."""
    chosen = model.config._attn_implementation
    require(chosen.startswith(STANDARD_IMPLEMENTATIONS), f'its attention is "{chosen}"')
    require(not model.config.output_attentions, "its config has output_attentions, which needs eager attention")

    def output_of(function: Function) -> Function:
        layer = SimpleNamespace(num_key_value_groups=1, training=False)
        return lambda *arguments: function(layer, *arguments, scaling=0.5)[0]

    def arguments() -> tuple[Tensor, ...]:
        return *noise(3, 1, 2, 5, 8), noise(1, 1, 5, 5)

    require_same(output_of(attend), output_of(source.eager_attention_forward), arguments)
    model.set_attn_implementation("heddle")
    require(model.config._attn_implementation == "heddle", "its attention cannot be exchanged")


def one_column_a_pair(table: Tensor) -> Tensor:
    require(table.dim() == 3 and not table.requires_grad, "its rotary tables train, or are not [B, S, D]")
    first, second = table.chunk(2, -1)
    if table not in has_equal_halves:
        require(not (table.is_cuda and torch.cuda.is_current_stream_capturing()), "a CUDA graph is being captured")
        has_equal_halves[table] = torch.equal(first, second)
    require(has_equal_halves[table], "its rotary tables give the two channels of a pair different angles")
    return first


def rotate(*tensors: Tensor, unsqueeze_dim: int = 1) -> Tensor | tuple[Tensor, ...]:
    """Takes Q and K, or one of them, and then cos and sin. `unsqueeze_dim` is the heads' axis."""
    *heads, cos, sin = tensors
    for one in heads:
        require_operands(one)
    cos, sin = one_column_a_pair(cos), one_column_a_pair(sin)
    rotated = [apply_rotary(one.transpose(1, unsqueeze_dim), cos, sin).transpose(1, unsqueeze_dim) for one in heads]
    return rotated[0] if len(rotated) == 1 else tuple(rotated)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_keywords_for_attention: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes heads [B, S, H, D] and gates [B, S, H]."""
    require(cu_seqlens is None, "what its own function makes of packed sequences depends on the installed packages")
    require_operands(query, key, value)
    output, state = gated_delta_rule(
        *(one.transpose(1, 2) for one in (query, key, value, g.float(), beta.float())),
        normalize=use_qk_l2norm_in_kernel,
        initial_state=None if initial_state is None else initial_state.float(),
    )
    return output.transpose(1, 2).contiguous(), state if output_final_state else None


@functools.cache
def check_rotation(own: Function) -> None:
    takes_both = "x" not in inspect.signature(own).parameters

    def arguments() -> tuple[Tensor, ...]:
        angles = noise(2, 5, 4).repeat(1, 1, 2)
        return *noise(2 if takes_both else 1, 2, 3, 5, 8), angles.cos(), angles.sin()

    require_same(rotate, own, arguments)


@functools.cache
def check_delta_rule(own: Function) -> None:
    def with_state(function: Function) -> Function:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return lambda state, *arguments: function(*arguments, initial_state=state, **options)

    def arguments() -> tuple[Tensor, ...]:
        return noise(1, 2, 8, 8), *noise(3, 1, 5, 2, 8), -noise(1, 5, 2).abs(), noise(1, 5, 2).sigmoid()

    require_same(with_state(delta_rule), with_state(own), arguments)


# By the name that a layer calls: what the report says, Heddle's function, and its check.
EXCHANGES: dict[str, tuple[str, Function, Function]] = {
    "apply_rotary_pos_emb": ("rotary positions", rotate, check_rotation),
    "torch_chunk_gated_delta_rule": ("gated delta rule", delta_rule, check_delta_rule),
}


def with_exchanged(function: Any, name: str) -> Function:
    """Returns a copy of a function, and of its decorators, that finds Heddle's function under the global `name`."""
    require(isinstance(function, FunctionType), "its forward has been wrapped")
    scope, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        require(name in scope, "its forward has been patched")
        _, ours, check = EXCHANGES[name]
        check(scope[name])  # The global may be patched at any time. A check that has passed is not repeated.
        scope = scope | {name: or_else(ours, scope[name])}
    elif closure is not None:
        closure = tuple(CellType(with_exchanged(inner, name)) if one.cell_contents is inner else one for one in closure)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@dataclass(frozen=True)
class TokenMixer:
    function_name: str

    @staticmethod
    def of(kind: type[nn.Module]) -> "TokenMixer | None":
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        return next((TokenMixer(name) for name in EXCHANGES if code is not None and name in code.co_names), None)

    @property
    def subject(self) -> str:
        return EXCHANGES[self.function_name][0]

    def check(self, own: Function, _layer: Any) -> None:
        with_exchanged(own, self.function_name)

    def forward(self, own: Function, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return with_exchanged(own, self.function_name)(with_fused_lora(layer), *arguments, **keywords)
