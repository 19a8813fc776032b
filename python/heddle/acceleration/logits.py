"""Logits that are computed only if something reads them.

`Logits` is a tensor with a shape, a type and a place in autograd's graph, but no memory. The first operator that needs
its values computes them. A few elementwise operators only note themselves down: the soft cap, and the cast and the copy
that Accelerate and DistributedDataParallel apply to all of a model's outputs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
SOFTCAP_OPERATORS = (aten.div.Tensor, aten.tanh.default, aten.mul.Tensor)
DEFERRED_OPERATORS = (*SOFTCAP_OPERATORS, aten._to_copy.default, aten.clone.default)


class Call(NamedTuple):
    operator: Callable[..., Tensor]
    arguments: tuple[Any, ...]  # after the logits
    keywords: dict[str, Any]


@dataclass
class Recipe:
    """The output layer's operands, which nobody else may hold, and the calls that follow it."""

    hidden: Tensor
    weight: Tensor
    calls: tuple[Call, ...] = ()

    @functools.cached_property
    def values(self) -> Tensor:
        values = torch.nn.functional.linear(self.hidden.detach(), self.weight.detach())
        for operator, arguments, keywords in self.calls:
            values = operator(values, *arguments, **keywords)
        return values

    @property
    def is_computed(self) -> bool:
        """Once there are values, they may have been changed in place."""
        return "values" in vars(self)

    def softcap(self) -> float | None:
        """Returns the cap that the calls apply, 0 if there are none, and None if they do anything else."""
        if not self.calls:
            return 0.0
        first, last = self.calls[0], self.calls[-1]
        is_cap = tuple(call.operator for call in self.calls) == SOFTCAP_OPERATORS and first.arguments == last.arguments
        return abs(first.arguments[0]) or None if is_cap else None


class Logits(Tensor):
    recipe: Recipe

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(recipe: Recipe, dtype: torch.dtype) -> "Logits":
        shape = (*recipe.hidden.shape[:-1], len(recipe.weight))
        logits = Tensor._make_wrapper_subclass(Logits, shape, dtype=dtype, device=recipe.hidden.device)
        logits.recipe = recipe
        return logits

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(f"heddle.accelerate: logits cannot be reshaped in place, as {operator} would")
        # A tensor that was made in inference mode could not be a view of this one, or be trained on later.
        with torch.inference_mode(False):
            if operator is aten.detach.default:
                return cls.of(arguments[0].recipe, arguments[0].dtype)
            if is_deferred(operator, arguments, keywords):
                logits = arguments[0]
                calls = (*logits.recipe.calls, Call(operator, arguments[1:], keywords))
                return cls.of(replace(logits.recipe, calls=calls), keywords.get("dtype") or logits.dtype)
            arguments, keywords = tree_map_only(Logits, lambda logits: logits.recipe.values, (arguments, keywords))
        return operator(*arguments, **keywords)


def is_deferred(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if operator not in DEFERRED_OPERATORS or not keywords.keys() <= {"dtype"}:
        return False
    logits, *numbers = tree_leaves(arguments)
    is_waiting = isinstance(logits, Logits) and logits.is_floating_point() and not logits.recipe.is_computed
    return is_waiting and all(isinstance(one, int | float) for one in numbers)


def on_values(name: str) -> Callable[..., Any]:
    return lambda logits, *arguments, **keywords: getattr(logits.view_as(logits), name)(*arguments, **keywords)


# Methods that reach a tensor's memory without an operator. A view of `Logits` is an ordinary tensor.
for name in "numpy tolist data_ptr untyped_storage __dlpack__ __reduce_ex__ __deepcopy__ __repr__".split():  # noqa: SIM905
    setattr(Logits, name, on_values(name))


class OutputLayer(torch.autograd.Function):
    """`linear(hidden, weight)` as `Logits`."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Logits:
        context.save_for_backward(hidden, weight)
        context.set_materialize_grads(False)
        return Logits.of(Recipe(hidden, weight), hidden.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if gradient is None:
            return None, None
        hidden, weight = context.saved_tensors
        return (
            gradient @ weight if context.needs_input_grad[0] else None,
            gradient.flatten(0, -2).t() @ hidden.flatten(0, -2) if context.needs_input_grad[1] else None,
        )
