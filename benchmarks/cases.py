"""The rows of the tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from contests import Contest, attention, block, packed, ruled, softmax, sparse, spatial, windowed


@dataclass
class Case:
    build: Callable[[], Contest]
    goal: float = 0.0  # the speed-up that the project aims at, on an H100
    dropout: float = 0.0
    deterministic: bool = False
    quantized: bool = False
    forward_only: bool = False
    label: str = ""  # in the chart, which leaves out a case without one


# Shapes are B, H, S, D, but for packed sequences, feature maps and softmax.
GPU_CASES = {
    "plain 4x32x4096x64": Case(partial(attention, (4, 32, 4096, 64)), 1.16, label="plain, head size 64"),
    "plain 4x16x4096x128": Case(partial(attention, (4, 16, 4096, 128)), 1.09, label="plain, head size 128"),
    "causal 4x32x4096x64": Case(partial(attention, (4, 32, 4096, 64), causal=True), 1.24),
    "causal 1x16x16384x128": Case(
        partial(attention, (1, 16, 16384, 128), causal=True), 1.16, label="causal, head size 128"
    ),
    "causal 4x8x4096x256": Case(
        partial(attention, (4, 8, 4096, 256), causal=True), 1.18, label="causal, head size 256"
    ),
    "plain 4x16x4096x96": Case(partial(attention, (4, 16, 4096, 96))),
    "causal 4x16x3000x80": Case(partial(attention, (4, 16, 3000, 80), causal=True)),
    "deterministic causal 4x16x4096x128": Case(
        partial(attention, (4, 16, 4096, 128), causal=True), 1.8, deterministic=True
    ),
    "GPT-2: causal, dropout 16x12x1024x64": Case(
        partial(attention, (16, 12, 1024, 64), causal=True), 1.3, 0.1, label="causal, dropout (GPT-2)"
    ),
    "BERT: padding, dropout 32x16x512x64": Case(
        partial(attention, (32, 16, 512, 64), mask="padding"), 1.8, 0.1, label="padding, dropout (BERT)"
    ),
    "MiniLM: padding, dropout 256x12x128x32": Case(partial(attention, (256, 12, 128, 32), mask="padding"), 2.0, 0.1),
    "float mask, causal and padding 16x12x1024x64": Case(
        partial(attention, (16, 12, 1024, 64), mask="causal and padding"), 2.0, label="a Hugging Face float mask"
    ),
    "T5: learned bias, dropout 16x16x1024x64": Case(
        partial(attention, (16, 16, 1024, 64), mask="learned"), 2.5, 0.1, label="learned bias, dropout (T5)"
    ),
    "Swin: learned bias 2048x4x49x32": Case(
        partial(attention, (2048, 4, 49, 32), mask="learned"), label="learned bias, tiny windows (Swin)"
    ),
    "document mask 4x16x4096x128": Case(
        partial(attention, (4, 16, 4096, 128), mask="documents"), 7.0, label="packed documents"
    ),
    "Llama: causal, 8 key heads 2x32x8192x128": Case(
        partial(attention, (2, 32, 8192, 128), causal=True, key_heads=8), 1.14
    ),
    "causal, 1 key head 2x24x4096x128": Case(partial(attention, (2, 24, 4096, 128), causal=True, key_heads=1), 1.2),
    "Qwen2.5: causal, 4 key heads 3x28x5000x128": Case(
        partial(attention, (3, 28, 5000, 128), causal=True, key_heads=4), 1.17
    ),
    "Gemma: causal, 1 key head 4x4x4096x256": Case(
        partial(attention, (4, 4, 4096, 256), causal=True, key_heads=1), 1.25
    ),
    "latent: causal, values of 128 2x32x4096x192": Case(
        partial(attention, (2, 32, 4096, 192), causal=True, value_width=128), 1.1
    ),
    "window of 1,024, 8 key heads 1x32x16384x128": Case(
        partial(windowed, (1, 32, 16384, 128), 8, 1024), 5.9, label="sliding window, 1k of 16k"
    ),
    "ALiBi, causal 4x32x4096x64": Case(partial(ruled, (4, 32, 4096, 64), "ALiBi", causal=True), 1.15),
    "soft cap, causal 4x16x4096x128": Case(partial(ruled, (4, 16, 4096, 128), "soft cap", causal=True), 1.08),
    "`score`: soft cap, causal 4x16x4096x128": Case(
        partial(ruled, (4, 16, 4096, 128), "own soft cap", causal=True), 0.97
    ),
    "`score`: learned relative table 8x16x2048x64": Case(partial(ruled, (8, 16, 2048, 64), "relative"), 0.6),
    "`score`: learned gates, causal 4x16x4096x128": Case(
        partial(ruled, (4, 16, 4096, 128), "gates", causal=True), 0.75
    ),
    "`keep`: prefix LM 4x16x4096x128": Case(partial(ruled, (4, 16, 4096, 128), "prefix"), 1.7),
    "`keep`: 13 x 13 neighbourhood 1x16x9216x64": Case(partial(ruled, (1, 16, 9216, 64), "neighbourhood"), 4.0),
    "short: causal, 4 key heads 64x16x256x128": Case(
        partial(attention, (64, 16, 256, 128), causal=True, key_heads=4), 1.9
    ),
    "packed, 200 tokens on average 32768x32x64": Case(partial(packed, (32768, 32, 64), 200), 2.0),
    "packed, 1,500 tokens on average 32768x16x128": Case(
        partial(packed, (32768, 16, 128), 1500), 2.2, label="packed sequences"
    ),
    "decoding, 65,536 keys, 8 key heads 1x32x1x128": Case(
        partial(attention, (1, 32, 1, 128), keys=65536, key_heads=8), 1.0, forward_only=True
    ),
    "decoding, 4,096 keys, 8 key heads 32x32x1x128": Case(
        partial(attention, (32, 32, 1, 128), keys=4096, key_heads=8), 1.0, forward_only=True
    ),
    "decoding, 8,192 keys, 8 key heads 4x32x1x64": Case(
        partial(attention, (4, 32, 1, 64), keys=8192, key_heads=8), 1.0, forward_only=True
    ),
    "decoding, 16,384 keys, 4 key heads 8x32x8x128": Case(
        partial(attention, (8, 32, 8, 128), keys=16384, key_heads=4), 3.6, forward_only=True
    ),
    "ViT 128x12x197x64": Case(partial(attention, (128, 12, 197, 64)), 1.5),
    "Swin: learned bias 512x8x144x32": Case(partial(attention, (512, 8, 144, 32), mask="learned"), 3.0),
    "cross-attention, 77 keys 8x10x4096x64": Case(partial(attention, (8, 10, 4096, 64), keys=77), 2.0),
    "float32 causal 8x12x1024x64": Case(
        partial(attention, (8, 12, 1024, 64), causal=True, dtype=torch.float32), 1.3, label="float32"
    ),
    "flash_sm80 4x32x4096x64": Case(partial(attention, (4, 32, 4096, 64), backend="flash_sm80"), 1.0),
    "flash_sm80 causal 4x16x4096x128": Case(
        partial(attention, (4, 16, 4096, 128), causal=True, backend="flash_sm80"), 1.0
    ),
    "sage, forward 1x24x16384x128": Case(
        partial(attention, (1, 24, 16384, 128), backend="sage"), 1.3, quantized=True, forward_only=True
    ),
    "sage, forward, causal 4x16x8192x128": Case(
        partial(attention, (4, 16, 8192, 128), causal=True, backend="sage"), 1.2, quantized=True, forward_only=True
    ),
    "block: causal, dropout 16x12x1024x64": Case(partial(block, (16, 12, 1024, 64), causal=True), 1.25, 0.1),
    "block: padding, dropout 32x16x512x64": Case(partial(block, (32, 16, 512, 64), causal=False), 1.45, 0.1),
    "sparse: 14 blocks of 128 a row 1x16x16384x128": Case(
        partial(sparse, (1, 16, 16384, 128), 128, 9), 6.0, label="block-sparse, 14 of 128 blocks"
    ),
    "sparse: 7 blocks of 64 a row 8x12x4096x64": Case(partial(sparse, (8, 12, 4096, 64), 64, 3, draws=3), 5.0),
    "sparse: 31 random blocks of 64 a row 1x16x16384x128": Case(
        partial(sparse, (1, 16, 16384, 128), 64, 1, draws=32, has_global=False), 6.0
    ),
    "sparse: 14 blocks of 32 a row 4x16x4096x64": Case(partial(sparse, (4, 16, 4096, 64), 32, 9), 3.0),
    "sparse: 22 blocks of 16 a row 4x16x4096x64": Case(partial(sparse, (4, 16, 4096, 64), 16, 17), 3.0),
    "spatial 4x512x64x64": Case(partial(spatial, (4, 512, 64, 64)), 1.5, label="one head of 512 on an image"),
    "spatial 2x512x75x75": Case(partial(spatial, (2, 512, 75, 75)), 3.0),
    "spatial 1x512x128x128": Case(partial(spatial, (1, 512, 128, 128)), 1.6),
    "softmax: mask, dropout 512x512x512": Case(partial(softmax, (512, 512, 512), masked=True), 2.2, 0.1),
    "softmax 2x8192x8192": Case(partial(softmax, (2, 8192, 8192)), 2.15),
    "log-softmax 1x4096x50257": Case(partial(softmax, (1, 4096, 50257), log=True), 1.25),
}

CPU_CASES = {
    "float32 2x8x1024x64": Case(partial(attention, (2, 8, 1024, 64), dtype=torch.float32)),
    "float32 causal 1x4x4096x128": Case(partial(attention, (1, 4, 4096, 128), causal=True, dtype=torch.float32)),
    "float32 16x12x128x64": Case(partial(attention, (16, 12, 128, 64), dtype=torch.float32)),
    "float32 8x12x197x64": Case(partial(attention, (8, 12, 197, 64), dtype=torch.float32)),
    "float32 one query, 2048 keys 4x8x1x64": Case(partial(attention, (4, 8, 1, 64), keys=2048, dtype=torch.float32)),
    "float32 decoding, 2048 keys 4x8x1x64": Case(
        partial(attention, (4, 8, 1, 64), keys=2048, dtype=torch.float32), forward_only=True
    ),
    "float32 decoding, 8192 keys, 2 key heads 1x8x1x128": Case(
        partial(attention, (1, 8, 1, 128), keys=8192, key_heads=2, dtype=torch.float32), forward_only=True
    ),
    "float32 packed, 32 tokens on average 4096x8x64": Case(partial(packed, (4096, 8, 64), 32, torch.float32)),
    "float32 packed, 500 tokens on average 4096x8x64": Case(partial(packed, (4096, 8, 64), 500, torch.float32)),
    "bfloat16 2x8x1024x64": Case(partial(attention, (2, 8, 1024, 64))),
    "float32 causal, dropout 2x8x1024x64": Case(
        partial(attention, (2, 8, 1024, 64), causal=True, dtype=torch.float32), dropout=0.1
    ),
    "float32 padding, dropout 8x12x512x64": Case(
        partial(attention, (8, 12, 512, 64), mask="padding", dtype=torch.float32), dropout=0.1
    ),
    "bfloat16 sparse: 8 blocks of 64 a row 1x4x4096x64": Case(partial(sparse, (1, 4, 4096, 64), 64, 3)),
    "bfloat16 sparse: 22 blocks of 16 a row 1x4x4096x64": Case(partial(sparse, (1, 4, 4096, 64), 16, 17)),
}
