"""What is timed: each case builds its inputs, Heddle's call, and the same computation in LibTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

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


def normal(*sizes: int) -> Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16)


def real_keys(batch: int, length: int) -> Tensor:
    """[B, 1, 1, S], for texts that fill from a quarter to all of the length."""
    return torch.arange(length) < torch.linspace(length / 4, length, batch).view(-1, 1, 1, 1)


def pinned(
    kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    if kernel == SDPBackend.EFFICIENT_ATTENTION and q.size(1) != k.size(1):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    with sdpa_kernel(kernel):
        return functional.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, enable_gqa=q.size(1) != k.size(1)
        )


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
    backend: str = "auto",
    dtype: torch.dtype = torch.bfloat16,
) -> Contest:
    batch, heads, length, width = shape
    key_shape = (batch, keys or length, key_heads or heads, width)
    inputs = [
        torch.randn(sizes, dtype=dtype).transpose(1, 2)
        for sizes in ((batch, length, heads, width), key_shape, key_shape)
    ]
    if mask == "learned":
        inputs.append(normal(1, heads, length, length))
    fixed = mask_of(mask, batch, length)

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = fixed, *, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.attention(q, k, v, bias, dropout, causal, enable_gqa=True, backend=backend)
        return output

    def peer(
        kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = fixed, *, dropout: float
    ) -> Tensor:
        return pinned(kernel, q, k, v, bias, causal, dropout)

    peers: dict[str, Function] = {name: partial(peer, kernel) for name, kernel in KERNELS.items()}
    if backend == "flash_sm80":  # against its own kind: cuDNN uses Hopper's instructions
        del peers["cuDNN"]
    return Contest(inputs, ours, peers)


def sparse(shape: tuple[int, int, int, int], size: int, window: int) -> Contest:
    """A window of blocks, one global row and column, and four random blocks a row. The peers are dense."""
    _, heads, length, _ = shape
    block_number = torch.arange(length // size)
    layout = ((block_number - block_number.unsqueeze(1)).abs() <= window // 2).repeat(heads, 1, 1)
    layout[:, 0] = layout[:, :, 0] = True
    layout.scatter_(2, torch.randint(length // size, (heads, length // size, 4)), True)

    def ours(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        output: Tensor = torch.ops.heddle.block_sparse_attention(q, k, v, layout, size, dropout)
        return output

    def masked(q: Tensor, k: Tensor, v: Tensor, *, dropout: float) -> Tensor:
        mask = layout.repeat_interleave(size, 1).repeat_interleave(size, 2).unsqueeze(0)
        return pinned(SDPBackend.EFFICIENT_ATTENTION, q, k, v, mask, False, dropout)

    dense = attention(shape)
    return Contest(dense.inputs, ours, dense.peers, masked)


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

    def peer(kernel: SDPBackend, x: Tensor, *weights: Tensor, dropout: float) -> Tensor:
        packed = functional.linear(functional.layer_norm(x, [channels], weights[0], weights[1]), *weights[2:])
        q, k, v = (part.view(batch, length, heads, width).transpose(1, 2) for part in packed.chunk(3, -1))
        return pinned(kernel, q, k, v, mask, causal, dropout).transpose(1, 2).flatten(2)

    return Contest(inputs, ours, {name: partial(peer, kernel) for name, kernel in KERNELS.items()})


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


@dataclass
class Case:
    build: Callable[[], Contest]
    goal: float  # the speed-up that the project aims at, on an H100
    dropout: float = 0.0
    deterministic: bool = False
    quantized: bool = False  # then the forward pass alone is timed


# Shapes are B, H, S, D, but for feature maps and softmax.
CASES = {
    "plain 4x32x4096x64": Case(partial(attention, (4, 32, 4096, 64)), 1.16),
    "plain 4x16x4096x128": Case(partial(attention, (4, 16, 4096, 128)), 1.09),
    "causal 4x32x4096x64": Case(partial(attention, (4, 32, 4096, 64), causal=True), 1.24),
    "causal 1x16x16384x128": Case(partial(attention, (1, 16, 16384, 128), causal=True), 1.16),
    "causal 4x8x4096x256": Case(partial(attention, (4, 8, 4096, 256), causal=True), 1.18),
    "deterministic causal 4x16x4096x128": Case(
        partial(attention, (4, 16, 4096, 128), causal=True), 1.8, deterministic=True
    ),
    "GPT-2: causal, dropout 16x12x1024x64": Case(partial(attention, (16, 12, 1024, 64), causal=True), 1.3, 0.1),
    "BERT: padding, dropout 32x16x512x64": Case(partial(attention, (32, 16, 512, 64), mask="padding"), 1.8, 0.1),
    "MiniLM: padding, dropout 256x12x128x32": Case(partial(attention, (256, 12, 128, 32), mask="padding"), 2.0, 0.1),
    "float mask, causal and padding 16x12x1024x64": Case(
        partial(attention, (16, 12, 1024, 64), mask="causal and padding"), 2.0
    ),
    "T5: learned bias, dropout 16x16x1024x64": Case(partial(attention, (16, 16, 1024, 64), mask="learned"), 2.5, 0.1),
    "document mask 4x16x4096x128": Case(partial(attention, (4, 16, 4096, 128), mask="documents"), 7.0),
    "Llama: causal, 8 key heads 2x32x8192x128": Case(
        partial(attention, (2, 32, 8192, 128), causal=True, key_heads=8), 1.14
    ),
    "ViT 128x12x197x64": Case(partial(attention, (128, 12, 197, 64)), 1.5),
    "cross-attention, 77 keys 8x10x4096x64": Case(partial(attention, (8, 10, 4096, 64), keys=77), 2.0),
    "float32 causal 8x12x1024x64": Case(partial(attention, (8, 12, 1024, 64), causal=True, dtype=torch.float32), 1.3),
    "flash_sm80 4x32x4096x64": Case(partial(attention, (4, 32, 4096, 64), backend="flash_sm80"), 1.0),
    "flash_sm80 causal 4x16x4096x128": Case(
        partial(attention, (4, 16, 4096, 128), causal=True, backend="flash_sm80"), 1.0
    ),
    "sage, forward 1x24x16384x128": Case(partial(attention, (1, 24, 16384, 128), backend="sage"), 1.3, quantized=True),
    "sage, forward, causal 4x16x8192x128": Case(
        partial(attention, (4, 16, 8192, 128), causal=True, backend="sage"), 1.2, quantized=True
    ),
    "block: causal, dropout 16x12x1024x64": Case(partial(block, (16, 12, 1024, 64), causal=True), 1.25, 0.1),
    "block: padding, dropout 32x16x512x64": Case(partial(block, (32, 16, 512, 64), causal=False), 1.45, 0.1),
    "sparse: 14 blocks of 128 a row 1x16x16384x128": Case(partial(sparse, (1, 16, 16384, 128), 128, 9), 6.0),
    "sparse: 8 blocks of 64 a row 8x12x4096x64": Case(partial(sparse, (8, 12, 4096, 64), 64, 3), 5.0),
    "sparse: 14 blocks of 32 a row 4x16x4096x64": Case(partial(sparse, (4, 16, 4096, 64), 32, 9), 3.0),
    "sparse: 22 blocks of 16 a row 4x16x4096x64": Case(partial(sparse, (4, 16, 4096, 64), 16, 17), 3.0),
    "spatial 4x512x64x64": Case(partial(spatial, (4, 512, 64, 64)), 1.5),
    "spatial 2x512x75x75": Case(partial(spatial, (2, 512, 75, 75)), 3.0),
    "spatial 1x512x128x128": Case(partial(spatial, (1, 512, 128, 128)), 1.6),
    "softmax: mask, dropout 512x512x512": Case(partial(softmax, (512, 512, 512), masked=True), 2.2, 0.1),
    "softmax 2x8192x8192": Case(partial(softmax, (2, 8192, 8192)), 2.15),
    "log-softmax 1x4096x50257": Case(partial(softmax, (1, 4096, 50257), log=True), 1.25),
}
