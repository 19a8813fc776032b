"""`heddle.accelerate`, which finds the modules of a `transformers` model that Heddle has a replacement for."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from heddle.acceleration.attention import TokenMixer, use_heddle_attention
from heddle.acceleration.layers import LayerNorm, Mlp, RmsNorm
from heddle.acceleration.loss import Loss
from heddle.acceleration.replacement import Replacement, UnsupportedError, install, require

Model = TypeVar("Model", bound=nn.Module)

# By their folders in `transformers.models`.
FAMILIES = {
    *("gpt2", "llama", "mistral", "phi3", "olmo3", "smollm3", "qwen2", "qwen3", "qwen3_5"),
    *("gemma2", "gemma3", "gemma4", "bert", "roberta", "xlm_roberta", "distilbert", "modernbert"),
}
FAMILIES_WITH_ZERO_CENTERED_NORMS = {"gemma2", "gemma3", "qwen3_5"}


def library_class(module: nn.Module) -> type[nn.Module]:
    """Returns the module's class, or for a subclass the one of `transformers` or torch that it derives from."""
    libraries = ("transformers.models.", "torch.nn.modules.")
    return next(kind for kind in type(module).__mro__ if kind.__module__.startswith(libraries))


def family_of(model: PreTrainedModel) -> str | None:
    """Returns None for a tower that reads images or sound, and for a model with code of its own."""
    family: str = model.config.model_type.removesuffix("_text").replace("-", "_")
    is_known = family in FAMILIES and library_class(model).__module__.startswith(f"transformers.models.{family}.")
    return family if is_known else None


def with_families(module: nn.Module, family: str | None = None) -> Iterator[tuple[nn.Module, str | None]]:
    """Yields each module, with the family of the innermost model that holds it."""
    if isinstance(module, PreTrainedModel):
        family = family_of(module)
    yield module, family
    for child in module.children():
        yield from with_families(child, family)


def replacement_for(kind: type[nn.Module], family: str) -> Replacement | None:
    if kind.__name__ == "LayerNorm":
        return LayerNorm()
    if kind.__name__.endswith("RMSNorm"):
        return RmsNorm(zero_centered=family in FAMILIES_WITH_ZERO_CENTERED_NORMS)
    if kind.__name__.endswith(("MLP", "FFN")):
        return Mlp()
    if kind.__name__.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return Loss()
    return TokenMixer.of(kind)


def change(module: nn.Module, family: str | None) -> str | None:
    """Returns the name of what Heddle now computes in the module, if anything."""
    kind = library_class(module)
    if family is None:
        require(not isinstance(module, PreTrainedModel), "Heddle does not have that family")
        return None
    if isinstance(module, PreTrainedModel) and module.base_model is module and not module.config.sub_configs:
        use_heddle_attention(module, sys.modules[kind.__module__])
        return "attention"
    if (replacement := replacement_for(kind, family)) is None:
        return None
    install(module, kind, replacement)
    return replacement.subject


def accelerate(model: Model) -> Model:
    """Puts Heddle's attention, norms, MLP and loss into a `transformers` model, or into one that peft has wrapped.

    The model is changed in place and returned, and its parameters and their names stay. Each replacement is first
    checked against the module's own code. What was changed and what was left alone is printed to stderr.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(one, PreTrainedModel) for one in model.modules()):
        raise TypeError(f"heddle.accelerate takes a model of transformers, but got a {type(model).__name__}")
    changed, left_alone = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for module, family in dict(with_families(model)).items():
        try:
            if subject := change(module, family):
                changed[type(module).__name__, subject] += 1
        except UnsupportedError as reason:
            left_alone[type(module).__name__, str(reason)] += 1
    lines = ["heddle.accelerate changed" + ("" if changed else " nothing")]
    lines += [f"  {count} {name}: {subject}" for (name, subject), count in changed.items()]
    lines += ["and left alone"] if left_alone else []
    lines += [f"  {count} {name}: {reason}" for (name, reason), count in left_alone.items()]
    print(*lines, sep="\n", file=sys.stderr)
    return model
