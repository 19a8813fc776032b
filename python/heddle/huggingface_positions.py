"""Sees to it that packed examples stay apart, where `transformers` would lose the packing on its way to attention.

A decoder leaves the packing out of its masks whenever it has a cache, which it has by default, and many models use the
positions for their embeddings alone. So a call whose examples only `position_ids` mark gets the keywords that a
collator would have added. A packed call is refused if the packing reaches neither a mask nor attention. The wrappers
here change nothing in a model that was not asked for Heddle's attention.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects
from transformers import PreTrainedModel

from heddle.huggingface_mask import Packing

Function = Callable[..., Any]

# The entries of a config's `layer_types` that carry a state from token to token.
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}


class ModelCall:
    awaits_packing = False  # whether a model has been called, and no mask or attention has yet taken up its packing

    def note_packing(self) -> None:
        # Dynamo would refuse this write in a checkpointed layer. It is safe: only the forward pass reads the flag.
        if self.awaits_packing:
            with_side_effects(self.stop_waiting)

    def stop_waiting(self) -> None:
        self.awaits_packing = False


class ThisThread(threading.local):
    """Dynamo drops a write to a thread-local attribute, but keeps one to an object that such an attribute holds."""

    def __init__(self) -> None:
        self.call = ModelCall()


this_thread = ThisThread()


def has_recurrent_layers(module: torch.nn.Module) -> bool:
    return not RECURRENT_LAYERS.isdisjoint(getattr(getattr(module, "config", None), "layer_types", None) or ())


def require_no_recurrent_layers(module: torch.nn.Module) -> None:
    """Recurrent layers do not read `position_ids`, so their state would pass from one packed example to the next."""
    if has_recurrent_layers(module):
        raise ValueError(
            'attn_implementation="heddle" cannot keep examples apart in recurrent layers by position_ids alone. '
            "Pad the examples, or give the collator return_flash_attn_kwargs=True and return_seq_idx=True, "
            "and install the kernels that those layers pack with, such as causal-conv1d and flash-linear-attention."
        )


def numbers_by_positions(positions: Tensor) -> Tensor | None:
    """Returns the number of each token's sequence if positions [B, S] count up, and go back to a row's first one.

    Multimodal positions [axes, B, S] need not count up, and go back on all their axes at once. Positions that never
    change mark no examples.
    """
    is_start = positions == positions[..., :1]
    if positions.ndim == 3:
        is_start = is_start.all(0)
        is_packed = is_start[:, 1:].any()
    else:
        is_packed = is_start[:, 1:].any() & (is_start[:, 1:] | (positions.diff() == 1)).all()
    is_packed = is_packed & ~is_start.all()
    if torch.compiler.is_compiling():
        remedy = "pass cu_seq_lens_q and cu_seq_lens_k too; most decoders also pack with use_cache=False"
        torch._assert_async(~is_packed, f"heddle: a compiled model cannot pack by position_ids alone; {remedy}")
        return None
    return is_start.cumsum(1) if is_packed else None


def with_packing_despite_cache(preprocess: Function) -> Function:
    """Takes `masking_utils._preprocess_mask_arguments`. A layer that reads its mask then finds the packing in it."""
    names = tuple(inspect.signature(preprocess).parameters)

    @functools.wraps(preprocess)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = preprocess(*arguments, **keywords)
        given = dict(zip(names, arguments, strict=False)) | keywords
        may_search = given["config"]._attn_implementation == "heddle" and not torch.compiler.is_compiling()
        is_finished, padding, numbers, queries, keys, *offsets = result
        positions = given.get("position_ids")
        may_be_packed = may_search and not is_finished and padding is None and numbers is None
        if may_be_packed and queries == keys and positions is not None and positions.shape[1:] == (queries,):
            numbers = numbers_by_positions(positions.expand(len(given["inputs_embeds"]), -1))
        if numbers is not None:
            this_thread.call.note_packing()
        return is_finished, padding, numbers, queries, keys, *offsets

    return wrapper


def tokens_in(given: dict[str, Any]) -> Tensor | None:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def positions_that_may_pack(given: dict[str, Any]) -> Tensor | None:
    """Takes a model's arguments by their names. Returns its positions for each row, unless it has a mask."""
    positions: Tensor | None = given.get("position_ids")
    tokens = tokens_in(given)
    if positions is None or tokens is None or given.get("attention_mask") is not None or positions.ndim not in (2, 3):
        return None
    batch, length = positions.shape[-2:]
    fits = length > 1 and tokens.shape[1:2] == (length,) and (batch == 1 or batch == len(tokens))
    return positions.expand(*positions.shape[:-2], len(tokens), length) if fits else None


def states_its_examples(given: dict[str, Any]) -> bool:
    """Whether a model's arguments have a collator's keywords, and no mask of the caller's that may keep them apart."""
    mask = given.get("attention_mask")
    has_keywords = given.get("cu_seq_lens_q") is not None or given.get("seq_idx") is not None
    return has_keywords and (mask is None or getattr(mask, "ndim", None) == 2)


def refuse_lost_examples(model: PreTrainedModel, given: dict[str, Any], positions: Tensor | None) -> None:
    """Raises an error if a row has several examples. Nothing in the model's call has kept them apart."""
    tokens, starts, numbers = tokens_in(given), given.get("cu_seq_lens_q"), given.get("seq_idx")
    message = (
        f'attn_implementation="heddle" cannot keep packed examples apart in {type(model).__name__}, which does '
        "not tell all its layers where they begin. Pad the examples instead."
    )
    is_packed = starts is not None and tokens is not None and len(starts) > len(tokens) + 1
    if not is_packed and numbers is not None:
        # Padding has a negative number.
        has_border = ((numbers.diff() != 0) & (numbers[..., 1:] >= 0) & (numbers[..., :-1] >= 0)).any()
        if torch.compiler.is_compiling():
            torch._assert_async(~has_border, message)
        else:
            is_packed = bool(has_border)
    if is_packed or (positions is not None and numbers_by_positions(positions) is not None):
        raise ValueError(message)


def runs_own_attention(model: PreTrainedModel) -> bool:
    """Whether a model was asked for Heddle's attention, but has its own."""
    return getattr(model, "is_fallback_from_heddle", False)


def keywords_for(numbers: Tensor) -> dict[str, Any]:
    """Returns the keywords that tell attention of the examples.

    A model's own code, such as an indexer that chooses keys, takes a collator's keywords to describe a single row.
    """
    packing, names = Packing.of(numbers), ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    return dict(zip(names, packing, strict=True)) if len(numbers) == 1 else {"packing_of_rows": packing}


def with_examples_apart(forward: Function) -> Function:
    parameters = inspect.signature(forward).parameters
    names, takes_keywords = tuple(parameters), any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    is_encoder_decoder = "decoder_input_ids" in names

    @functools.wraps(forward)
    def wrapper(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names[1:], arguments, strict=False)) | keywords
        uses_heddle = model.config._attn_implementation == "heddle"
        if not uses_heddle and not runs_own_attention(model):
            return forward(model, *arguments, **keywords)
        positions, is_stated = positions_that_may_pack(given), states_its_examples(given)
        if positions is None and not is_stated:
            return forward(model, *arguments, **keywords)
        # A compiled graph cannot add keywords for what it finds, but its masks can hold the packing.
        may_search = not torch.compiler.is_compiling() or has_recurrent_layers(model)
        if positions is not None and not is_stated and may_search:
            numbers = numbers_by_positions(positions)
            if numbers is None:
                return forward(model, *arguments, **keywords)
            require_no_recurrent_layers(model)
            keywords |= keywords_for(numbers) if takes_keywords and uses_heddle else {}
        this_thread.call.awaits_packing = True
        try:
            result = forward(model, *arguments, **keywords)
            is_lost = this_thread.call.awaits_packing or is_encoder_decoder
        finally:
            this_thread.call.awaits_packing = False
        if is_lost:
            refuse_lost_examples(model, given, positions)
        return result

    wrapper.holds_examples_apart = True  # type: ignore[attr-defined]
    return wrapper


def hold_examples_apart(model: PreTrainedModel) -> None:
    """Wraps the `forward` of a model's class, once, unless it just hands `position_ids` to a text model within it."""
    kind = type(model)
    names = inspect.signature(kind.forward).parameters
    has_inner_model = "labels" in names or "text_config" in model.config.sub_configs
    hands_on = has_inner_model and "position_ids" in names and "decoder_input_ids" not in names
    needs_wrapper = "input_ids" in names and (not hands_on or runs_own_attention(model))
    if needs_wrapper and not hasattr(kind.forward, "holds_examples_apart"):
        kind.forward = with_examples_apart(kind.forward)
