"""Each function calls the operator of its name in `torch.ops.heddle`. A call that is wrong raises ValueError."""

# mypy: disable-error-code="empty-body"

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypedDict, TypeVar, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from heddle import native

native.load()

__all__ = [
    "Options",
    "apply_rotary",
    "attention",
    "attention_with_lse",
    "attention_with_weights",
    "block_sparse_attention",
    "custom_attention",
    "fused_attention",
    "fused_attention_with_layer_norm",
    "fused_layer_norm",
    "fused_linear",
    "fused_mlp",
    "fused_norm",
    "fused_residual_norm",
    "fused_rms_norm",
    "gated_delta_rule",
    "linear_cross_entropy",
    "log_softmax",
    "packed_attention",
    "softmax",
    "softmax_dropout",
    "spatial_attention",
    "top_k_layout",
]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def operator(declaration: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    overload = getattr(torch.ops.heddle, declaration.__name__).default

    @functools.wraps(declaration)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return cast(Result, overload(*arguments, **keywords))

    return call


class Options(TypedDict, total=False):
    """The keywords that all attention functions share."""

    scale: float | None
    backend: str
    bottom_right: bool
    window_left: int
    window_right: int
    softcap: float
    key_lengths: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


@operator
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **options: Unpack[Options],
) -> Tensor:
    """Takes the arguments of `scaled_dot_product_attention`, and more. Heads are [..., H, S, D]."""


@operator
def custom_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    score: str | None = None,
    keep: str | None = None,
    names: list[str] | None = None,
    tensors: list[Tensor] | None = None,
    enable_gqa: bool = False,
    **options: Unpack[Options],
) -> Tensor:
    """Replaces each score by the expression `score`, and hides those for which `keep` is false."""


@operator
def attention_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """Also returns each row's log-sum-exp."""


@operator
def attention_with_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the probabilities from before dropout, and the dropout mask, in quadratic memory."""


@operator
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    score: str | None = None,
    keep: str | None = None,
    names: list[str] | None = None,
    tensors: list[Tensor] | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Takes sequences end to end, as [tokens, H, D]. It has no `key_lengths`."""


@operator
def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    block_size: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    score: str | None = None,
    keep: str | None = None,
    names: list[str] | None = None,
    tensors: list[Tensor] | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Computes only the blocks that `layout` [H, query blocks, key blocks] keeps."""


@operator
def top_k_layout(query: Tensor, key: Tensor, block_size: int, k: int, *, is_causal: bool = False) -> Tensor:
    """Returns the layout with each row's `k` blocks whose mean key scores highest against the row's mean query."""


@operator
def spatial_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_heads: int = 1,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    is_causal: bool = False,
    **options: Unpack[Options],
) -> Tensor:
    """Attends over the pixels of feature maps [B, C, ...]."""


@operator
def fused_attention(
    input: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    num_heads: int,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    num_kv_heads: int | None = None,
    memory: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Projects `input` [B, S, E] to Q, K and V, and attends. There is no output projection."""


@operator
def fused_attention_with_layer_norm(
    input: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    num_heads: int,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    num_kv_heads: int | None = None,
    eps: float = 1e-5,
    memory: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """Normalizes the input first. Returns the context and the normalized input."""


@operator
def softmax(input: Tensor, mask: Tensor | None = None, is_causal: bool = False, *, scale: float = 1.0) -> Tensor:
    """Scales, masks and normalizes the last axis."""


@operator
def log_softmax(input: Tensor, mask: Tensor | None = None, is_causal: bool = False, *, scale: float = 1.0) -> Tensor:
    """Returns the logarithm of `softmax`."""


@operator
def softmax_dropout(
    input: Tensor, mask: Tensor | None = None, is_causal: bool = False, dropout_p: float = 0.0, *, scale: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `softmax` after dropout, before it, and the dropout mask."""


@operator
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = True,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Linear attention on heads [B, H, S, D] with gates [B, Hv, S]. Returns the output and the last states."""


@operator
def fused_layer_norm(input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Applies LayerNorm to the last axis."""


@operator
def fused_rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-6, *, zero_centered: bool = False) -> Tensor:
    """Applies RMSNorm to the last axis. With `zero_centered`, the gain is 1 + `weight`."""


@operator
def fused_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    norm_type: str = "layer",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """Returns `norm(input) * (1 + scale) + shift`, where `scale` and `shift` are [B, E], as in adaLN."""


@operator
def fused_residual_norm(
    stream: Tensor,
    update: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    *,
    norm_type: str = "layer",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `stream + gate * dropout(update)`, and its `fused_norm`. `gate` is [B, E]."""


@operator
def apply_rotary(
    input: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
) -> Tensor:
    """Rotates heads [B, H, S, D] by tables [S, pairs], after an RMSNorm if that has a weight."""


@operator
def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora_down: Tensor | None = None,
    lora_up: Tensor | None = None,
    lora_dropout_p: float = 0.0,
) -> Tensor:
    """Projects the last axis, and adds LoRA's update."""


@operator
def fused_mlp(
    input: Tensor,
    expand_weight: Tensor,
    expand_bias: Tensor | None,
    contract_weight: Tensor,
    contract_bias: Tensor | None,
    *,
    activation: str = "gelu",
    gated: bool = False,
    expand_lora_down: Tensor | None = None,
    expand_lora_up: Tensor | None = None,
    contract_lora_down: Tensor | None = None,
    contract_lora_up: Tensor | None = None,
) -> Tensor:
    """Returns `contract(activation(expand(input)))`. When `gated`, the first half of `expand`'s rows is the gate."""


@operator
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    softcap: float = 0.0,
) -> Tensor:
    """Returns `cross_entropy(linear(input, weight), target)`, and never holds all the logits."""
