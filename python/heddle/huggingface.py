"""Registers `attn_implementation="heddle"` with `transformers`.

A model describes its mask as a function, built of a few known parts. Where all of them are options of Heddle's, the
layers get those options in the mask's place. Any other mask is dense, as SDPA's is.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from heddle.functions import Options, attention, packed_attention


class Structure(NamedTuple):
    """A query sees so many keys before and after its own position, or all of them for -1."""

    left: int = -1
    right: int = -1
    padding: Tensor | None = None  # bool [B, 1, 1, Sk], true for real keys
    starts: Tensor | None = None  # where the packed sequences start among the B * S tokens
    longest: int = 0

    @property
    def ndim(self) -> int:
        """`generate` may hand a finished mask back to the model, which asks for this."""
        return 4


def parts_of(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """Returns the name and the settings of each function that a mask is the intersection of."""
    if getattr(function, "__module__", "") != masking_utils.__name__:
        return [("", {})]
    name, settings = function.__qualname__.split(".")[0], dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        return [part for inner in settings["mask_functions"] for part in parts_of(inner)]
    # Inside a packed sequence, positions are as far apart as indices.
    return parts_of(settings["mask_function"]) if name == "remap_positions_for_packed_sequence" else [(name, settings)]


def structure_of(function: Callable[..., Any]) -> Structure | None:
    lefts, rights, found = [], [], Structure()
    for name, settings in parts_of(function):
        if name == "causal_mask_function":
            rights.append(0)
        elif name == "sliding_window_overlay" and settings["sliding_window"] > 0:
            lefts.append(settings["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay":
            lefts.append(settings["sliding_window"])
            rights.append(settings["sliding_window"])
        elif name == "packed_sequence_mask_function" and found.starts is None:
            numbers = settings["packed_sequence_mask"]
            rows = torch.arange(len(numbers), device=numbers.device)[:, None]
            lengths = (numbers + rows * numbers.numel()).unique_consecutive(return_counts=True)[1]
            starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
            found = Structure(starts=starts, longest=int(lengths.max()))
        elif name != "bidirectional_mask_function":
            return None
    return found._replace(left=min(lefts, default=-1), right=min(rights, default=-1))


def make_mask(**request: Any) -> Structure | Tensor | None:
    padding, keys, first_key = request.get("attention_mask"), request["kv_length"], request.get("kv_offset", 0)
    if isinstance(padding, Structure):
        return padding
    found = structure_of(request.get("mask_function", masking_utils.causal_mask_function))
    if found is not None and found.starts is not None and padding is None:
        return found
    # A model that reads its mask itself forbids these skips. A static cache has keys past the last query.
    may_skip = request.get("allow_is_causal_skip", True) or request.get("allow_is_bidirectional_skip", False)
    is_banded = found is not None and (found.left, found.right) != (-1, -1)
    first_query = request.get("q_offset")
    is_aligned = isinstance(first_query, int) and first_query + request["q_length"] == first_key + keys
    if found is None or found.starts is not None or not may_skip or (is_banded and not is_aligned):
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(**request)
    if padding is not None:
        padding = torch.nn.functional.pad(padding, (-first_key, first_key + keys - padding.shape[1]))[:, None, None]
        padding = None if padding.all() else padding
    is_plain_causal = (found.left, found.right) == (-1, 0) and padding is None and request["q_length"] in (1, keys)
    return padding if is_plain_causal or not is_banded else found._replace(padding=padding)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Structure | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Returns [B, S, H, D], and no weights."""
    options = Options(scale=scaling, softcap=softcap or 0.0, sinks=s_aux)
    if isinstance(attention_mask, Structure):
        left, right, mask, starts, longest = attention_mask
        options.update({"window_left": left, "window_right": right, "bottom_right": True})
        if starts is not None:
            if position_bias is not None:
                raise ValueError('attn_implementation="heddle" takes no position bias beside packed sequences')
            q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value))
            output = packed_attention(q, k, v, starts, starts, longest, longest, dropout, enable_gqa=True, **options)
            return output.unflatten(0, (len(query), -1)), None
    else:
        mask = attention_mask
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if mask is None and is_causal and query.shape[2] > 1:
            options["window_right"] = 0
    if position_bias is not None and mask is not None:
        mask = position_bias + mask if mask.is_floating_point() else position_bias.where(mask, -torch.inf)
    output = attention(query, key, value, position_bias if mask is None else mask, dropout, enable_gqa=True, **options)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register("heddle", attend)
AttentionMaskInterface.register("heddle", make_mask)
