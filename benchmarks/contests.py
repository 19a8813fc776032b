"""What is timed: each contest has its inputs, Heddle's call, and the same computation in LibTorch."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

Function = Callable[..., Tensor]
KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass
class Contest:
    """Each function takes the inputs and a keyword `dropout`. The last peer also serves, in float32, as the check."""

    inputs: list[Tensor]
    ours: Function
    peers: dict[str, Function]
    check: Function | None = None  # in place of the last peer
    flex: Function | None = None


def normal(*sizes: int) -> Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16)


def real_keys(batch: int, length: int) -> Tensor:
    """[B, 1, 1, S], for texts that fill from a quarter to all of the length."""
    return torch.arange(length) < torch.linspace(length / 4, length, batch).view(-1, 1, 1, 1)


def kernels() -> dict[str, SDPBackend | None]:
    """On the CPU, LibTorch chooses."""
    return {**KERNELS} if torch.get_default_device().type == "cuda" else {"SDPA": None}


def pinned(
    kernel: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    if kernel == SDPBackend.EFFICIENT_ATTENTION and q.size(1) != k.size(1):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    with sdpa_kernel(kernel) if kernel and q.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, enable_gqa=q.size(1) != k.size(1)
        )


def flex_on(blocks: BlockMask) -> Function:
    """Its mask is prepared ahead, and that is not timed."""
    attend: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v, dropout: attend(q, k, v, block_mask=blocks)


def mask_of(kind: str | None, batch: int, length: int) -> Tensor | None:
    position = torch.arange(length)
    earlier = position <= position.unsqueeze(1)
    if kind == "causal and padding":
        hidden = ~(real_keys(batch, length) & earlier)
        return hidden.to(torch.bfloat16) * torch.finfo(torch.bfloat16).min
    if kind == "documents":
        number = torch.rand(batch, 1, 1, length).lt(1 / 700).cumsum(-1)
        return (number == number.mT) & earlier
    return real_keys(batch, length) if kind == "padding" else None


def attention(
    shape: tuple[int, int, int, int],
    causal: bool = False,
    mask: str | None = None,
    key_heads: int = 0,
    keys: int = 0,
    value_width: int = 0,
    backend: str = "auto",
    dtype: torch.dtype = torch.bfloat16,
) -> Contest:
    batch, heads, length, width = shape
    cache = (batch, keys or length, key_heads or heads)
    inputs = [
        torch.randn(sizes, dtype=dtype).transpose(1, 2)
        for sizes in ((batch, length, heads, width), (*cache, width), (*cache, value_width or width))
    ]
    if mask == "learned":
        inputs.append(normal(1, heads, length, length))
    fixed = mask_of(mask, batch, length)

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = fixed, *, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.attention(q, k, v, bias, dropout, causal, enable_gqa=True, backend=backend)
        return output

    def peer(
        kernel: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = fixed, *, dropout: float
    ) -> Tensor:
        return pinned(kernel, q, k, v, bias, causal, dropout)

    peers: dict[str, Function] = {name: partial(peer, kernel) for name, kernel in kernels().items()}
    if backend == "flash_sm80":  # against its own kind: cuDNN uses Hopper's instructions
        del peers["cuDNN"]
    if mask == "documents" and fixed is not None:
        blocks = create_block_mask(lambda b, _, i, j: fixed[b, 0, i, j], batch, None, length, length, fixed.device)
        return Contest(inputs, ours, peers, flex=flex_on(blocks))
    return Contest(inputs, ours, peers)


def windowed(shape: tuple[int, int, int, int], key_heads: int, window: int) -> Contest:
    """Each query sees the last `window` keys up to its own. The peers are causal, since a mask makes them slower."""
    causal = attention(shape, causal=True, key_heads=key_heads)

    def ours(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        operator = torch.ops.heddle.attention
        output: Tensor = operator(q, k, v, None, dropout, True, enable_gqa=True, window_left=window - 1)
        return output

    def masked(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        band = torch.ones(shape[2], shape[2], dtype=torch.bool).tril().triu(1 - window)
        return pinned(SDPBackend.EFFICIENT_ATTENTION, q, k, v, band, False, dropout)

    return Contest(causal.inputs, ours, causal.peers, masked)


def ruled(shape: tuple[int, int, int, int], rule: str, causal: bool = False) -> Contest:
    """LibTorch has no kernels for these rules, so the peers leave them out."""
    batch, heads, length, width = shape
    plain = attention(shape, causal)
    j = torch.arange(length)
    i = j.unsqueeze(1)
    side = round(length**0.5)
    slopes = torch.exp2(torch.arange(1, heads + 1) * (-8 / heads))
    prefix = torch.linspace(length / 8, length / 2, batch).int()
    is_near = ((i // side - j // side).abs() <= 6) & ((i % side - j % side).abs() <= 6)
    # Each rule has Heddle's keywords, and its formula on all the scores.
    rules: dict[str, tuple[dict[str, Any], Function]] = {
        "ALiBi": ({"alibi_slopes": slopes}, lambda s: s - slopes.view(-1, 1, 1) * (i - j).abs()),
        "soft cap": ({"softcap": 5.0}, lambda s: 5 * torch.tanh(s / 5)),
        "own soft cap": ({"score": "5 * tanh(s / 5)"}, lambda s: 5 * torch.tanh(s / 5)),
        "relative": (
            {"score": "s + table[h, clamp(j - i, -128, 128) + 128]", "names": ["table"]},
            lambda s, table: s + table[:, (j - i).clamp(-128, 128) + 128],
        ),
        "gates": (
            {"score": "s * gain[b, h, i] + bias[b, h, j]", "names": ["gain", "bias"]},
            lambda s, gain, bias: s * gain.unsqueeze(3) + bias.unsqueeze(2),
        ),
        "prefix": (
            {"keep": "j <= i or j < prefix[b]", "names": ["prefix"], "tensors": [prefix]},
            lambda s: s.where((j <= i) | (j < prefix.view(-1, 1, 1, 1)), -torch.inf),
        ),
        "neighbourhood": (
            {"keep": f"abs(i // {side} - j // {side}) <= 6 and abs(i % {side} - j % {side}) <= 6"},
            lambda s: s.where(is_near, -torch.inf),
        ),
    }
    keywords, formula = rules[rule]
    learned = {"relative": [torch.randn(heads, 257)], "gates": [torch.rand(shape[:3]) + 0.5, torch.randn(shape[:3])]}

    def ours(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor, dropout: float) -> Tensor:
        given = keywords | ({"tensors": tables} if tables else {})
        output: Tensor = torch.ops.heddle.custom_attention(q, k, v, None, dropout, causal, **given)
        return output

    def composed(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor, dropout: float) -> Tensor:
        scores = formula(q @ k.mT * width**-0.5, *tables)
        return functional.dropout((scores.where(j <= i, -torch.inf) if causal else scores).softmax(-1), dropout) @ v

    def without_tables(peer: Function) -> Function:
        return lambda *tensors, dropout: peer(*tensors[:3], dropout=dropout)

    peers = {name: without_tables(peer) for name, peer in plain.peers.items()}
    return Contest(plain.inputs + learned.get(rule, []), ours, peers, composed)


def packed(shape: tuple[int, int, int], mean_length: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    """Causal sequences of random lengths, end to end in [tokens, H, D]."""
    tokens = shape[0]
    cuts = torch.randperm(tokens - 1)[: tokens // mean_length - 1].sort().values + 1
    starts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full([1], tokens)]).int()
    lengths = starts.diff().tolist()
    longest = max(lengths)

    def ours(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.packed_attention(q, k, v, starts, starts, longest, longest, dropout, True)
        return output

    def varlen(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        operator = torch.ops.aten._flash_attention_forward
        output: Tensor = operator(q, k, v, starts, starts, longest, longest, dropout, True, False)[0]
        return output

    def loop(*tensors: Tensor, dropout: float) -> Tensor:
        sequences = zip(*(x.transpose(0, 1).unsqueeze(0).split(lengths, 2) for x in tensors), strict=True)
        return torch.cat([pinned(None, q, k, v, None, True, dropout)[0].transpose(0, 1) for q, k, v in sequences])

    peers: dict[str, Function] = {"FlashAttention-2": varlen} if starts.is_cuda else {"SDPA": loop}
    return Contest([torch.randn(shape, dtype=dtype) for _ in range(3)], ours, peers, loop)


def sparse(
    shape: tuple[int, int, int, int], size: int, window: int, draws: int = 4, has_global: bool = True
) -> Contest:
    """A window of blocks, a global row and column, and `draws` random blocks a row. The peers are dense."""
    _, heads, length, _ = shape
    block_number = torch.arange(length // size)
    layout = ((block_number - block_number.unsqueeze(1)).abs() <= window // 2).repeat(heads, 1, 1)
    if has_global:
        layout[:, 0] = layout[:, :, 0] = True
    layout.scatter_(2, torch.randint(length // size, (heads, length // size, draws)), True)

    def ours(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.block_sparse_attention(q, k, v, layout, size, dropout)
        return output

    def masked(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        mask = layout.repeat_interleave(size, 1).repeat_interleave(size, 2).unsqueeze(0)
        return pinned(SDPBackend.EFFICIENT_ATTENTION, q, k, v, mask, False, dropout)

    dense = attention(shape)
    if size != 128:  # which FlexAttention's backward pass needs
        return Contest(dense.inputs, ours, dense.peers, masked)
    counts = layout.sum(-1, dtype=torch.int32).unsqueeze(0)
    columns = (~layout).int().argsort(stable=True).int().unsqueeze(0)
    whole_blocks = BlockMask.from_kv_blocks(torch.zeros_like(counts), columns, counts, columns.clone())
    return Contest(dense.inputs, ours, dense.peers, masked, flex_on(whole_blocks))


def block(shape: tuple[int, int, int, int], causal: bool) -> Contest:
    """LayerNorm, the QKV projection and attention. Without `causal`, the keys are padded."""
    batch, heads, length, width = shape
    channels = heads * width
    mask = None if causal else real_keys(batch, length)
    inputs = [normal(batch, length, channels), normal(channels), normal(channels)]
    inputs += [normal(3 * channels, channels) / channels**0.5, normal(3 * channels)]

    def ours(*tensors: Tensor, dropout: float) -> Tensor:
        context: Tensor = torch.ops.heddle.fused_attention_with_layer_norm(*tensors, heads, mask, dropout, causal)[0]
        return context

    def peer(kernel: SDPBackend | None, x: Tensor, *weights: Tensor, dropout: float) -> Tensor:
        packed = functional.linear(functional.layer_norm(x, [channels], weights[0], weights[1]), *weights[2:])
        q, k, v = (part.view(batch, length, heads, width).transpose(1, 2) for part in packed.chunk(3, -1))
        return pinned(kernel, q, k, v, mask, causal, dropout).transpose(1, 2).flatten(2)

    return Contest(inputs, ours, {name: partial(peer, kernel) for name, kernel in kernels().items()})


def spatial(shape: tuple[int, int, int, int]) -> Contest:
    """One head over the pixels of B x C x H x W maps."""

    def ours(*maps: Tensor, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.spatial_attention(*maps, dropout_p=dropout)
        return output

    def transposed(*maps: Tensor, dropout: float) -> Tensor:
        q, k, v = (x.flatten(2).mT.contiguous().unsqueeze(1) for x in maps)
        return pinned(SDPBackend.EFFICIENT_ATTENTION, q, k, v, None, False, dropout).mT.reshape(shape)

    def eager(*maps: Tensor, dropout: float) -> Tensor:
        q, k, v = (x.flatten(2) for x in maps)
        weights = functional.dropout((q.mT @ k * shape[1] ** -0.5).softmax(-1), dropout)
        return (v @ weights.mT).view(shape)

    return Contest([normal(*shape) for _ in range(3)], ours, {"memory-efficient": transposed, "eager": eager})


def softmax(shape: tuple[int, int, int], masked: bool = False, log: bool = False) -> Contest:
    mask = normal(*shape[1:]) if masked else None

    def ours(x: Tensor, *, dropout: float) -> Tensor:
        operators = torch.ops.heddle
        output: Tensor = (
            operators.log_softmax(x, mask) if log else operators.softmax_dropout(x, mask, False, dropout)[0]
        )
        return output

    def peer(x: Tensor, *, dropout: float) -> Tensor:
        scores = x if mask is None else x + mask
        return scores.log_softmax(-1) if log else functional.dropout(scores.softmax(-1), dropout)

    return Contest([normal(*shape)], ours, {"eager": peer})
