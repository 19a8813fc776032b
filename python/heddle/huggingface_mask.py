"""The mask that a `transformers` model gets under `attn_implementation="heddle"`.

A model describes its mask as a function, built of a few known parts. Those parts become options of Heddle's, which a
`Mask` carries to the layers. Only Heddle's attention knows that form. To all other code, such as a model that slices
its mask or adds it to scores of its own, a `Mask` behaves as the tensor that eager attention gets.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._pytree import tree_map_only
from transformers import masking_utils


class Packing(NamedTuple):
    """Sequences that lie end to end in a batch's B * S tokens, as `packed_attention` takes them."""

    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int

    @staticmethod
    def of(numbers: Tensor) -> "Packing":
        """Takes [B, S], the number of each token's sequence within its row. It waits for the GPU."""
        lengths = torch.cat([row.unique_consecutive(return_counts=True)[1] for row in numbers])
        starts, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
        return Packing(starts, starts, longest, longest)

    def as_mask(self, batch: int, queries: int, keys: int) -> Tensor:
        """Returns bool [B, 1, Sq, Sk] for each row's last Sq tokens, which is true within each sequence."""
        tokens = torch.arange(batch * keys, device=self.query_starts.device).view(batch, 1, keys)
        of_queries, of_keys = (torch.bucketize(tokens, starts, right=True) for starts in self[:2])
        return of_queries[..., -queries:, None] == of_keys[..., None, :]


class Mask:
    """Stands for an additive mask [B, 1, Sq, Sk] whose last query lines up with its last key."""

    ndim = 4

    def __init__(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.left = self.right = -1  # how many keys a query sees before and after its position; -1 is all
        self.visible: Tensor | None = None  # bool: the padding [B, 1, 1, Sk], or all that no option can say
        self.empty_rows: Tensor | None = None  # bool [B, 1, Sq, 1], if some queries may see no key
        self.packing: Packing | None = None
        self.may_be_packed = False  # whether the batch came without padding, and without earlier tokens
        self.packing_from_layers: tuple[Tensor, Packing | None] | None = None  # the layers' keyword, and its packing
        self.dense: Tensor | None = None  # once other code has read the mask, and may have changed it
        self.whole: Mask | None = None  # the mask that this one is the last rows of
        self.wants_weights = False  # whether the pass collects attention weights

    def as_tensor(self) -> Tensor:
        if self.dense is None and self.whole is not None:
            self.dense = self.whole.as_tensor()[:, :, -self.shape[2] :].to(self.device)
        if self.dense is None:
            batch, _, queries, keys = self.shape
            visible = torch.ones(queries, keys, dtype=torch.bool, device=self.device)
            visible = visible.triu(keys - queries - self.left) if self.left >= 0 else visible
            visible = visible.tril(keys - queries + self.right) if self.right >= 0 else visible
            visible = visible if self.visible is None else visible & self.visible
            packing = self.packing if self.packing_from_layers is None else self.packing_from_layers[1]
            visible = visible if packing is None else visible & packing.as_mask(batch, queries, keys)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.dense = zeros.masked_fill(~visible, torch.finfo(self.dtype).min)
        return self.dense

    def hide_padding(self, padding: Tensor) -> None:
        """Takes bool [B, Sk], true for real keys. It waits for the GPU, to leave out what has no effect."""
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and padding.all():
            return
        _, _, queries, keys = self.shape
        positions = torch.arange(keys - queries, keys, device=padding.device)
        first = (positions - self.left).clamp(min=0) if self.left >= 0 else torch.zeros_like(positions)
        end = (positions + self.right + 1).clamp(0, keys) if self.right >= 0 else torch.full_like(positions, keys)
        real_before = torch.nn.functional.pad(padding.cumsum(1), (1, 0))
        empty_rows = (real_before[:, first] == real_before[:, end])[:, None, :, None]
        self.visible = padding[:, None, None]
        self.empty_rows = empty_rows if is_compiling or empty_rows.any() else None

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """A move to another device keeps the options, for a model whose layers lie on several."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if self.dense is not None or target.dtype != self.dtype:
            return self.as_tensor().to(target)
        moved = copy.copy(self)
        vars(moved).update(tree_map_only(Tensor, lambda part: part.to(target.device), vars(self)), device=target.device)
        return moved

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        """A slice of the last queries keeps the options, for Gemma 4's layers that share keys."""
        queries = last_queries_in(index, self.shape) if self.dense is None else 0
        if queries == 0:
            return self.as_tensor()[index]
        if queries == self.shape[2]:
            return self
        rows = Mask((self.shape[0], 1, queries, self.shape[3]), self.dtype, self.device)
        rows.left, rows.right = self.left, self.right
        rows.packing, rows.may_be_packed = self.packing, self.may_be_packed
        rows.whole = self if self.whole is None else self.whole
        rows.visible = None if self.visible is None else self.visible[:, :, -queries:]
        rows.empty_rows = None if self.empty_rows is None else self.empty_rows[:, :, -queries:]
        return rows

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(Mask, Mask.as_tensor, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def last_queries_in(index: Any, shape: tuple[int, int, int, int]) -> int:
    """Returns how many queries an index such as `[:, :, -n:, :]` takes, and 0 for an index of any other form."""
    is_sliced = isinstance(index, tuple) and len(index) == len(shape) and all(isinstance(one, slice) for one in index)
    if not is_sliced or any(one.stop is not None or one.step is not None for one in index):
        return 0
    batch, heads, first, keys = (one.start or 0 for one in index)
    if batch or heads or keys:
        return 0
    return min(-first, shape[2]) if first < 0 else max(shape[2] - first, 0)


def empty_rows_of(mask: Tensor | None) -> Tensor | None:
    """Returns bool [..., Sq, 1], true where a bool or additive mask hides every key."""
    if mask is None or mask.numel() == 0:
        return None
    largest = mask.amax(-1, keepdim=True)
    return largest <= torch.finfo(mask.dtype).min if mask.is_floating_point() else largest == 0


def forward_to_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.as_tensor(), name)(*others)


# Python looks for operators on the class, and not through `__getattr__`.
for name in "setitem len neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Mask, f"__{name}__", forward_to_tensor(f"__{name}__"))


def parts_of(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """Returns the name and the settings of each function that a mask is the intersection of."""
    if getattr(function, "__module__", "") != masking_utils.__name__:
        return [("", {})]
    name, settings = function.__qualname__.split(".")[0], dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        return [part for inner in settings["mask_functions"] for part in parts_of(inner)]
    # Inside a packed sequence, positions are as far apart as indices.
    return parts_of(settings["mask_function"]) if name == "remap_positions_for_packed_sequence" else [(name, settings)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def read_closures(function: Callable[..., Any]) -> tuple[int, int, Packing | None] | None:
    lefts, rights, packing = [], [], None
    for name, settings in parts_of(function):
        if name == "causal_mask_function":
            rights.append(0)
        elif name == "sliding_window_overlay" and settings["sliding_window"] > 0:
            lefts.append(settings["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay" and settings["sliding_window"] >= 0:
            lefts.append(settings["sliding_window"])
            rights.append(settings["sliding_window"])
        elif name == "packed_sequence_mask_function" and packing is None:
            packing = Packing.of(settings["packed_sequence_mask"])
        elif name != "bidirectional_mask_function":
            return None
    return min(lefts, default=-1), min(rights, default=-1), packing


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def compiles_one_graph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


def options_of(function: Callable[..., Any]) -> tuple[int, int, Packing | None] | None:
    """Returns the window's two sides and the packing, or None for a function that has any other part."""
    if function is masking_utils.causal_mask_function:
        return -1, 0, None
    if function is masking_utils.bidirectional_mask_function:
        return -1, -1, None
    # Reading a closure breaks the graph.
    if torch.compiler.is_exporting() or (torch.compiler.is_dynamo_compiling() and compiles_one_graph()):
        return None
    return read_closures(function)  # type: ignore[no-any-return]


def make_mask(**request: Any) -> Mask | None:
    """Takes the keywords of `masking_utils.eager_mask`."""
    padding, queries, keys = request.get("attention_mask"), request["q_length"], request["kv_length"]
    if isinstance(padding, Mask):  # `generate` hands a finished mask back to the model.
        return padding
    first_query, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    shape = (request["batch_size"], 1, queries, keys)
    mask = Mask(shape, request.get("dtype", torch.float32), request.get("device", torch.device("cpu")))
    options = options_of(request.get("mask_function", masking_utils.causal_mask_function))
    # `transformers` forbids these skips once it has added a part, such as a packing that one graph cannot look into.
    may_skip = request.get("allow_is_causal_skip", True) or request.get("allow_is_bidirectional_skip", False)
    may_hold_packing = options[2] is not None if options else torch.compiler.is_compiling() and not may_skip
    mask.may_be_packed = padding is None and queries == keys and queries > 1 and not may_hold_packing

    hides_only_padding = options is not None and options[:2] == (-1, -1) and options[2] is None
    # A static cache has keys past the last query.
    is_aligned = isinstance(first_query, int) and first_query + queries == first_key + keys
    if options is None or not (hides_only_padding or is_aligned) or (padding is not None and padding.ndim != 2):
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        mask.visible = masking_utils.sdpa_mask(**request)
        mask.empty_rows = empty_rows_of(mask.visible)
        return mask

    mask.left, mask.right, mask.packing = options
    if padding is not None:
        mask.hide_padding(torch.nn.functional.pad(padding, (-first_key, first_key + keys - padding.shape[1])).bool())
    is_needed = not hides_only_padding or mask.visible is not None or mask.may_be_packed
    return mask if is_needed or not request.get("allow_is_bidirectional_skip") else None
