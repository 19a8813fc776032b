"""Registers `attn_implementation="heddle"` with `transformers`.

A model computes what it would under eager attention, or is refused. Two rules see to that. Code that reads a mask
itself finds eager attention's (see `huggingface_mask`). And each keyword that a layer passes to its attention is used,
known to be harmless, or refused.
"""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.utils.output_capturing import _active_collector

from heddle.functions import Options, attention, attention_with_weights, packed_attention
from heddle.huggingface_mask import Mask, Packing, empty_rows_of, make_mask
from heddle.huggingface_positions import (
    hold_examples_apart,
    numbers_by_positions,
    require_no_recurrent_layers,
    this_thread,
    with_packing_despite_cache,
)

# Models hand every keyword that they do not read down to attention. These say nothing that its other arguments do not.
HARMLESS_KEYWORDS = {
    *("deterministic", "position_embeddings"),  # from the layer
    *("use_cache", "cache", "cache_params", "cache_position", "past_key_values", "encoder_outputs"),  # for decoding
    *("labels", "shift_labels", "logits_to_keep", "num_items_in_batch"),  # for the loss
    *("input_ids", "inputs_embeds", "token_type_ids", "special_tokens_mask", "length"),  # from a tokenizer
    *("assistant_masks", "completion_mask"),  # from a data set, for a collator that makes the labels
    *("mm_token_type_ids", "grid_thw", "second_per_grid_ts"),  # from a processor of images
}
HARMLESS_PREFIXES = ("output_", "return_", "decoder_")


def refusal(module: torch.nn.Module, cause: str, remedy: str = "") -> ValueError:
    return ValueError(
        f'attn_implementation="heddle" cannot run {type(module).__name__}, which {cause}. '
        f'Load the model with attn_implementation="eager"{remedy}.'
    )


def check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in HARMLESS_KEYWORDS and not name.startswith(HARMLESS_PREFIXES):
            remedy = ", or if attention has no use for that, add it to heddle.huggingface.HARMLESS_KEYWORDS"
            raise refusal(module, f"passes the keyword `{name}` to its attention", remedy)


def packing_by_tokens(mask: Mask, seq_idx: Tensor | None, position_ids: Tensor | None) -> Packing | None:
    """Finds the packing that a model has left out of its mask, as an encoder does."""
    batch, _, _, length = mask.shape
    given = position_ids if seq_idx is None else seq_idx
    # Dynamo gets `in` wrong for symbolic sizes.
    if not mask.may_be_packed or given is None or (given.shape != (batch, length) and given.shape != (1, length)):
        return None
    # The search waits for the GPU, so the layers share its result.
    if mask.packing_from_layers is not None and mask.packing_from_layers[0] is given:
        return mask.packing_from_layers[1]
    numbers = numbers_by_positions(given) if seq_idx is None else given
    packing = None if numbers is None else Packing.of(numbers.expand(batch, -1))
    if not torch.compiler.is_compiling():
        mask.packing_from_layers = given, packing
    return packing


def joined(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """Either mask may be bool or additive."""
    if mask is None or other is None:
        return other if mask is None else mask
    if other.is_floating_point():
        return mask + other if mask.is_floating_point() else other.where(mask, -torch.inf)
    return mask.where(other, -torch.inf) if mask.is_floating_point() else mask & other


def selected(indices: Tensor, keys: int) -> Tensor:
    """Turns each query's chosen keys [B, Sq, k] into bool [B, 1, Sq, Sk]. An index out of range chooses none."""
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    return places.new_zeros(*places.shape[:2], keys + 1, dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]


def require_fit_for_packing(module: torch.nn.Module, mask: Tensor, same_example: Tensor) -> None:
    """A layer's own mask gives each example what it gets alone only if it stays within them, or goes by distance."""
    visible = mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask
    visible, same_example = torch.broadcast_tensors(visible, same_example)
    is_unfit = (visible & ~same_example).any() & (visible[..., 1:, 1:] != visible[..., :-1, :-1]).any()
    cause = "chooses its keys across packed examples"
    if torch.compiler.is_compiling():
        torch._assert_async(~is_unfit, f"heddle: a layer {cause}; pad the examples instead")
    elif is_unfit:
        raise refusal(module, cause, ", or pad the examples instead")


def are_weights_collected(module: torch.nn.Module, mask: Tensor | Mask | None) -> bool:
    """A model collects attention weights with hooks, and need not pass `output_attentions` down to its attention."""
    # Reading the collector breaks a compiled graph, as the hooks themselves do.
    may_read = not torch.compiler.is_compiling() or getattr(module, "_forward_hooks", None)
    is_collected = bool(may_read) and "attentions" in (_active_collector.get() or ())
    if not isinstance(mask, Mask):
        return is_collected
    if is_collected:  # Gradient checkpointing runs the layer again, after the collector has gone.
        mask.wants_weights = True
    return mask.wants_weights


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    packing_of_rows: Packing | None = None,
    seq_idx: Tensor | None = None,
    position_ids: Tensor | None = None,
    output_attentions: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes heads [B, H, S, D]. Returns the output [B, Sq, H, D], and the weights if the model is asked for them."""
    check_keywords(module, keywords)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    options: Options = {"scale": scaling, "softcap": softcap or 0.0, "sinks": s_aux}
    dropout = dropout if getattr(module, "training", True) else 0.0
    output_attentions = output_attentions or are_weights_collected(module, attention_mask)

    known = attention_mask if isinstance(attention_mask, Mask) else None
    known = known if known is not None and known.shape == (batch, 1, queries, keys) else None
    if packing_of_rows is not None:
        cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k = packing_of_rows
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        tokens = queries if known is None or known.whole is None else known.whole.shape[2]
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise refusal(module, "gets only one of cu_seq_lens_q and cu_seq_lens_k")
        if tokens != keys:
            raise refusal(module, "gets packed examples, but has a filled cache or is not self-attention")
        starts = cu_seq_lens_q.to(query.device), cu_seq_lens_k.to(query.device)
        torch._assert_async(starts[0][-1] == batch * keys, "heddle: cu_seq_lens_q must end with the token count")
        packing: Packing | None = Packing(*starts, int(max_length_q or keys), int(max_length_k or keys))
    else:
        packing = None if known is None else packing_by_tokens(known, seq_idx, position_ids)
        if seq_idx is None and known is not None and (packing is not None or known.packing is not None):
            require_no_recurrent_layers(module)
    if packing is not None and getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise refusal(module, "belongs to an encoder-decoder, whose two sides one packing cannot describe")
    if packing is not None:
        this_thread.call.note_packing()

    if known is not None and known.dense is None:
        options["window_left"], options["window_right"] = known.left, known.right
        options["bottom_right"] = bool(queries != keys)
        mask, empty_rows, packing = known.visible, known.empty_rows, packing or known.packing
    else:
        mask = attention_mask.as_tensor() if isinstance(attention_mask, Mask) else attention_mask
        empty_rows = empty_rows_of(mask)
        # A causal layer may state its band here in place of a mask. A bidirectional one stays so, as it does in eager.
        if mask is None and queries > 1 and getattr(module, "is_causal", is_causal) and is_causal is not False:
            options["window_left"], options["window_right"] = (sliding_window or 0) - 1, 0
    if indices is not None:
        if indices.shape[:-1] != (batch, queries):
            raise refusal(module, f"passes `indices` of shape {tuple(indices.shape)}, not [B, Sq, k]")
        mask = joined(mask, selected(indices, keys))
    if packing is not None and mask is not None and (known is None or mask is not known.visible):
        require_fit_for_packing(module, mask, packing.as_mask(batch, queries, keys))
    mask = joined(mask, position_bias)

    if packing is not None and mask is None and queries == keys and not output_attentions:
        q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value))
        output = packed_attention(q, k, v, *packing, dropout, enable_gqa=True, **options)
        return output.unflatten(0, (batch, queries)), None
    if packing is not None:
        mask = joined(mask, packing.as_mask(batch, queries, keys))
    if not output_attentions:
        output, weights = attention(query, key, value, mask, dropout, enable_gqa=True, **options), None
    elif softcap or s_aux is not None:
        raise refusal(module, "has a soft cap or sinks, and is asked for output_attentions")
    else:
        output, weights, kept = attention_with_weights(query, key, value, mask, dropout, enable_gqa=True, **options)
        weights = weights * kept / (1 - dropout if dropout < 1 else 1)
    if empty_rows is not None and s_aux is None and queries > 1:
        # Eager attention gives a padding token that sees nothing the mean of the values. A recurrent layer reads that,
        # and so does the loss of the first token after left padding. The mean does not depend on Q and K, which get no
        # gradient from it. Eager attention gives them one, as autograd misses that its mask rounds the scores away.
        mean = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // value.shape[1], 1)
        output = torch.where(empty_rows, mean.to(output.dtype), output)
    return output.transpose(1, 2).contiguous(), weights


def has_own_attention(model: PreTrainedModel) -> bool:
    """Whether one of the library's models bypasses `AttentionInterface`, or picks its attention from a table."""
    family = next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None)
    if family is None or not issubclass(family, PreTrainedModel):
        return False
    tables = (one for one in vars(sys.modules[family.__module__]).values() if isinstance(one, dict))
    return not family._can_set_attn_implementation() or any(isinstance(table.get("eager"), type) for table in tables)


choose_implementation = PreTrainedModel.get_correct_attn_implementation


@functools.wraps(choose_implementation)
def choose_heddle_only_if_used(
    model: PreTrainedModel, requested_attention: str | None, *rest: Any, **named: Any
) -> str:
    if requested_attention == "heddle":
        if has_own_attention(model):
            message = f"{type(model).__name__} has its own attention, and runs that in place of Heddle's"
            warnings.warn(message, stacklevel=2)
            model.is_fallback_from_heddle = True  # type: ignore[assignment]
            requested_attention = "eager"
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                hold_examples_apart(part)
    return choose_implementation(model, requested_attention, *rest, **named)


AttentionInterface.register("heddle", attend)
AttentionMaskInterface.register("heddle", make_mask)
# `transformers` checks that a model supports each of its own implementations, but lets any model take a registered one.
PreTrainedModel.get_correct_attn_implementation = choose_heddle_only_if_used  # type: ignore[method-assign,assignment]
masking_utils._preprocess_mask_arguments = with_packing_despite_cache(masking_utils._preprocess_mask_arguments)
