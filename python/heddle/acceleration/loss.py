"""The replacement for a language model's output layer and loss, which never holds all the logits.

The model's own `forward` runs, on a stand-in whose output layer returns `Logits`. If those reach the loss function
unread, the loss comes from the layer's operands. If the model does anything else with them, it gets their values.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from heddle.acceleration import linear
from heddle.acceleration.logits import Logits, OutputLayer
from heddle.acceleration.replacement import (
    Function,
    UnsupportedError,
    compute_type,
    noise,
    or_else,
    require,
    require_operands,
    require_same,
    stand_in,
)
from heddle.functions import linear_cross_entropy


def output_weight(model: Any) -> Tensor:
    require(hasattr(model, "lm_head"), "it has no lm_head")
    require(model.loss_function is ForCausalLMLoss, "it has a loss function of its own")
    head = linear.read(model.lm_head)
    require(head.bias is None and head.lora_a is None, "its lm_head has a bias or an adapter")
    return head.weight


def deferred_logits(weight: Tensor, hidden: Tensor) -> Any:
    require_operands(hidden, weight)
    # With copies, the logits are still this pass's when they are read after the optimizer's step.
    return OutputLayer.apply(*(one.to(compute_type(hidden), copy=True) for one in (hidden, weight)))  # type: ignore[no-untyped-call]


def fused_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_keywords_for_attention: Any,
) -> Tensor:
    """Takes the arguments of `ForCausalLMLoss`."""
    if not isinstance(logits, Logits) or logits.recipe.is_computed or (softcap := logits.recipe.softcap()) is None:
        raise UnsupportedError("the model has read or changed its logits")
    require(logits.shape[-1] == vocab_size, "its lm_head does not have the vocabulary's size")
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    hidden, targets = logits.recipe.hidden.flatten(0, -2), shift_labels.flatten().to(logits.device)
    total = linear_cross_entropy(
        hidden, logits.recipe.weight, targets, ignore_index=ignore_index, reduction="sum", softcap=softcap
    )
    if num_items_in_batch is not None:
        return total / torch.as_tensor(num_items_in_batch, device=total.device)
    # As in torch, the mean over no target is NaN, and its gradient is zero.
    count = (targets != ignore_index).sum()
    return (total / count.clamp(min=1)).where(count > 0, torch.nan)


@dataclass(frozen=True)
class Loss:
    subject = "loss"

    def check(self, _own: Function, model: Any) -> None:
        output_weight(model)

        def losses(logits_of: Function, loss_of: Function, weight: Tensor, hidden: Tensor) -> list[Tensor]:
            logits, labels = logits_of(weight, hidden), torch.tensor([[1, 2, -100, 4], [5, 0, 3, 3]])
            return [loss_of(logits, labels, len(weight), num_items_in_batch=count) for count in (None, 11)]

        require_same(
            functools.partial(losses, deferred_logits, fused_loss),
            functools.partial(losses, lambda weight, hidden: hidden @ weight.t(), model.loss_function),
            lambda: (noise(6, 8), noise(2, 4, 8)),
        )

    def forward(self, own: Function, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        require(keywords.get("labels") is not None and torch.is_grad_enabled(), "the logits are probably wanted")
        require(not torch._C._are_functorch_transforms_active(), "torch.func does not take `Logits`")
        head = or_else(functools.partial(deferred_logits, output_weight(model)), model.lm_head)
        loss_function = or_else(fused_loss, model.loss_function)
        return own(stand_in(model, lm_head=head, _loss_function=loss_function), *arguments, **keywords)
