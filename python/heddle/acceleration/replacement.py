"""How a module's `forward` is replaced, and how the replacement is checked.

A module keeps its parameters, children and hooks, and only gets a subclass of its class, under the same name. The new
`forward` looks at the module anew in each call, since adapters, hooks and types come and go. For whatever it does not
understand it raises `UnsupportedError`, before it has any effect, and the module's own code runs instead.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
Module = TypeVar("Module", bound=nn.Module)

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOK_TABLES = [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


class UnsupportedError(Exception):
    """Says why a module's own code has to run."""


class Replacement(Hashable, Protocol):
    """A value that can be pickled. In both methods, `own` is the `forward` of the module's own class."""

    @property
    def subject(self) -> str:
        """What Heddle computes, as the report names it."""

    def check(self, own: Function, module: Any, /) -> None:
        """Raises `UnsupportedError` unless `forward` suits the module and computes what `own` does."""

    def forward(self, own: Function, module: Any, /, *arguments: Any, **keywords: Any) -> Any: ...


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def require_plain(*modules: nn.Module) -> None:
    """A replacement reads these modules without calling them, so a call must do no more than their classes say."""
    for module in modules:
        attributes = vars(module)
        has_hooks = any(GLOBAL_HOOK_TABLES) or any(attributes[table] for table in HOOK_TABLES)
        require(not has_hooks and "forward" not in attributes, "one of its layers has hooks")


def require_floats(*tensors: Tensor | None) -> None:
    is_plain = all(one is None or (type(one) in (Tensor, nn.Parameter) and one.dtype in FLOAT_TYPES) for one in tensors)
    require(is_plain, "its weights are quantized, sharded or in float64")


def require_operands(hidden: Tensor, *weights: Tensor | None) -> None:
    """Outside autocast, mixed types are the module's own business: it may promote them, or refuse them."""
    require_floats(hidden, *weights)
    require(hidden.is_cuda or hidden.is_cpu, "Heddle does not run on its device")
    may_mix = torch.is_autocast_enabled(hidden.device.type)
    fits = all(
        one is None or (one.device == hidden.device and (may_mix or one.dtype == hidden.dtype)) for one in weights
    )
    require(fits, "its input and its weights differ in device or type")


def compute_type(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def or_else(ours: Function, own: Function) -> Function:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(*arguments, **keywords)
        except UnsupportedError:
            pass  # Outside the handler, an error of the model's own has no misleading context.
        return own(*arguments, **keywords)

    return call


def stand_in(module: Module, **attributes: Any) -> Module:
    """Returns a shallow copy in which `attributes` hide the module's own, be they children or parameters."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def require_same(ours: Function, own: Function, make_arguments: Callable[[], tuple[Any, ...]]) -> None:
    """Compares two functions on small random arguments, on the CPU and in float32. The caller's RNG state stays."""

    def results(function: Function) -> list[Tensor]:
        torch.default_generator.manual_seed(0)
        return [one for one in tree_leaves(function(*make_arguments())) if one is not None]

    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        try:
            torch.testing.assert_close(results(ours), results(own), rtol=2e-5, atol=2e-5)
        except UnsupportedError:
            raise
        except AssertionError as error:
            raise UnsupportedError("its results differ from Heddle's") from error
        except Exception as error:  # The model's code may be of any version, or patched in any way.
            raise UnsupportedError(f"its check failed with {error!r}") from error


@functools.cache
def subclass_with(kind: Any, own: Function, replacement: Replacement) -> type[nn.Module]:
    """Takes the `forward` that was checked, which gives way if the class is patched later."""
    ours = torch.compiler.disable(or_else(functools.partial(replacement.forward, own), own))

    # `Trainer` and `generate` read the signature. torch.compile gets the module's own code, which it fuses itself.
    @functools.wraps(own)
    def forward(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        runs_own = torch.compiler.is_compiling() or kind.forward is not own
        return (kind.forward if runs_own else ours)(module, *arguments, **keywords)

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return empty_module, (kind, replacement), module.__getstate__()

    # `transformers` and peft know a class by its name, and write that into the files that they save.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), names | {"forward": forward, "__reduce_ex__": reduce, "is_accelerated": True})


def empty_module(kind: Any, replacement: Replacement) -> nn.Module:
    """Unpickling starts here, since the subclass cannot be found by its name."""
    return object.__new__(subclass_with(kind, kind.forward, replacement))


def install(module: nn.Module, kind: Any, replacement: Replacement) -> None:
    """Takes the class that `replacement` is meant for. A module that has its replacement already keeps it."""
    require(type(module) is kind, f"it is a subclass of {kind.__name__}")
    if "is_accelerated" not in vars(kind):
        require("forward" not in vars(module), "its forward has been wrapped")
        replacement.check(kind.forward, module)
        module.__class__ = subclass_with(kind, kind.forward, replacement)
