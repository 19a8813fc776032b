"""Finds examples that only `position_ids` mark as packed, where `transformers` would lose those on their way.

A decoder leaves the packing out of its masks whenever it has a cache, which it has by default. Two encoders use the
positions for their embeddings alone. The wrappers here change nothing under another attention implementation.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


def numbers_by_positions(positions: Tensor) -> Tensor | None:
    """Returns the number of each token's sequence if positions [B, S] count up, and go back to a row's first one."""
    is_start = positions == positions[:, :1]
    is_packed = is_start[:, 1:].any() & (is_start[:, 1:] | (positions.diff() == 1)).all()
    if torch.compiler.is_compiling():
        remedy = "pass cu_seq_lens_q and cu_seq_lens_k too, or use_cache=False to a decoder"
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
        if given["config"]._attn_implementation != "heddle" or torch.compiler.is_compiling():
            return result
        is_finished, padding, numbers, queries, keys, *offsets = result
        positions = given.get("position_ids")
        may_be_packed = not is_finished and padding is None and numbers is None and queries == keys
        if may_be_packed and positions is not None and positions.shape[1:] == (queries,):
            numbers = numbers_by_positions(positions.expand(len(given["inputs_embeds"]), -1))
        return is_finished, padding, numbers, queries, keys, *offsets

    return wrapper


def with_positions_for_attention(forward: Function) -> Function:
    """Takes the `forward` of a model that hands its layers every keyword but `position_ids`."""
    names = tuple(inspect.signature(forward).parameters)

    @functools.wraps(forward)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        if given["self"].config._attn_implementation == "heddle":
            keywords["model_position_ids"] = given.get("position_ids")
        return forward(*arguments, **keywords)

    return wrapper
