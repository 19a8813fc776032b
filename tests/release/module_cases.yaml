# The modules that a release records. A case with few keys holds the defaults, and one with all holds how each is read.
# A case with an `input` shape is also run. A `saved` one goes through torch::save, with random weights.
fused_defaults:
  config: {type: FusedAttention, embed_dim: 8, num_heads: 2}
  input: [2, 6, 8]
  saved: true
fused:
  config: &fused
    {type: FusedAttention, embed_dim: 8, num_heads: 4, num_kv_heads: 2, head_dim: 3, bias: false,
     output_projection: true, causal: true, keep_prob: 0.75, scale: 0.4, window_left: 3, window_right: 1, softcap: 2,
     backend: chunked}
  input: [2, 6, 8]
  saved: true
fused_norm_defaults:
  config: {type: FusedAttentionWithLayerNorm, embed_dim: 8, num_heads: 2}
  input: [2, 6, 8]
  saved: true
fused_norm:
  config: {<<: *fused, type: FusedAttentionWithLayerNorm, bias: true, causal: false, eps: 0.1}
  input: [2, 6, 8]
  saved: true
fused_norm_without_bias:
  config: {<<: *fused, type: FusedAttentionWithLayerNorm}
  input: [2, 6, 8]
  saved: true
fused_rotary:
  config: {type: FusedAttention, embed_dim: 8, num_heads: 2, causal: true, output_projection: true, output_bias: false,
           qk_norm: rms, qk_norm_eps: 0.1, sinks: true, lora: {rank: 2, alpha: 3, targets: [q, v, out]},
           rotary: {theta: 50, interleaved: true, scaling: yarn, factor: 2, original_positions: 4}}
  input: [2, 6, 8]
  saved: true
fused_alibi:
  config: {type: FusedAttention, embed_dim: 8, num_heads: 2, alibi: true, lora: {targets: [qkv]}}
  input: [2, 6, 8]
  saved: true
fused_expression:
  config: {type: FusedAttention, embed_dim: 8, num_heads: 2, score: "s + table[h, j]", keep: j <= i + 1,
           tensors: {table: [2, 6]}}
  input: [2, 6, 8]
  saved: true
norm_defaults:
  config: {type: FusedNorm, embed_dim: 8}
  input: [2, 6, 8]
  saved: true
norm:
  config: {type: FusedNorm, embed_dim: 8, norm_type: zero_centered_rms, eps: 0.1}
  input: [2, 6, 8]
  saved: true
mlp_defaults:
  config: {type: FusedMlp, embed_dim: 4}
  input: [2, 6, 4]
  saved: true
mlp:
  config: {type: FusedMlp, embed_dim: 4, hidden_dim: 6, activation: silu, gated: true, bias: false, lora: {rank: 2}}
  input: [2, 6, 4]
  saved: true
block_defaults:
  config: {type: TransformerBlock, attention: {embed_dim: 4, num_heads: 2}}
  input: [2, 6, 4]
  saved: true
block:
  config: {type: TransformerBlock, attention: {embed_dim: 4, num_heads: 2, causal: true, rotary: {}},
           mlp: {hidden_dim: 6, gated: true}, norm_type: rms, eps: 0.1, norm_placement: sandwich, dropout: 0.25}
  input: [2, 6, 4]
  saved: true
cross_entropy_defaults:
  config: {type: LinearCrossEntropy, embed_dim: 4, classes: 7}
  input: [6, 4]
  saved: true
cross_entropy:
  config: {type: LinearCrossEntropy, embed_dim: 4, classes: 7, ignore_index: 2, reduction: none, softcap: 2}
  input: [6, 4]
  saved: true
softmax_defaults:
  config: {type: FusedSoftmax}
softmax:
  config: {type: FusedSoftmax, causal: true, scale: 2, keep_prob: 0.5}
  input: [2, 5, 5]
  saved: true
log_softmax:
  config: {type: FusedSoftmax, log: true}
  input: [2, 5, 5]
spatial_defaults:
  config: {type: SpatialAttention, channels: 32}
spatial:
  config: {type: SpatialAttention, channels: 8, num_heads: 2, num_groups: 4, eps: 0.1, keep_prob: 0.5, scale: 0.3,
           backend: chunked}
  input: [1, 8, 2, 3]
  saved: true
spatial_cross:
  config: {type: SpatialAttention, channels: 8, num_groups: 2, context_channels: 3, dropout: 0.25}
  input: [1, 8, 2, 3]
  context: [1, 3, 5]
  saved: true
sparse:
  config: {type: BlockSparseAttention, block_size: 32, causal: true, keep_prob: 0.5, scale: 2, backend: chunked,
           pattern: {type: dense}}
  input: &long [1, 2, 192, 2]
  saved: true
literal:
  config: {type: BlockSparseAttention, pattern: {type: literal, layout: [x.., .x., x.x]}}
  input: [1, 2, 48, 2]
  saved: true
token_mask:
  config: {type: BlockSparseAttention, pattern: {type: token_mask, mask: [[1, 0], [0, 0]]}}
  input: [1, 1, 2, 2]
dense_defaults:
  config: {type: BlockSparseAttention, pattern: {type: dense}}
sliding_window_defaults:
  config: {type: BlockSparseAttention, pattern: {type: sliding_window}}
strided_defaults:
  config: {type: BlockSparseAttention, pattern: {type: strided}}
fixed_defaults:
  config: {type: BlockSparseAttention, pattern: {type: fixed}}
variable_defaults:
  config: {type: BlockSparseAttention, pattern: {type: variable}}
bigbird_defaults:
  config: {type: BlockSparseAttention, pattern: {type: bigbird}}
longformer_defaults:
  config: {type: BlockSparseAttention, pattern: {type: longformer}}
neighborhood_defaults:
  config: {type: BlockSparseAttention, pattern: {type: neighborhood, width: 8}}
sliding_window:
  config:
    type: BlockSparseAttention
    pattern: {type: sliding_window, num_sliding_window_blocks: 5, attention: unidirectional}
  input: *long
strided:
  config:
    type: BlockSparseAttention
    pattern: {type: strided, num_sliding_window_blocks: 1, stride: 3, different_layout_per_head: true}
  input: *long
fixed:
  config:
    type: BlockSparseAttention
    pattern: {type: fixed, num_local_blocks: 6, num_global_blocks: 2, horizontal_global_attention: true,
              num_different_global_patterns: 2, different_layout_per_head: true}
  input: *long
variable:
  config:
    type: BlockSparseAttention
    pattern: {type: variable, local_window_blocks: [1, 3], global_block_indices: [2], global_block_end_indices: [4],
              horizontal_global_attention: true, num_random_blocks: 1}
  input: *long
bigbird:
  config:
    type: BlockSparseAttention
    pattern: {type: bigbird, num_sliding_window_blocks: 1, num_global_blocks: 2, num_random_blocks: 2, seed: 7,
              different_layout_per_head: true}
  input: *long
longformer:
  config:
    type: BlockSparseAttention
    pattern: {type: longformer, num_sliding_window_blocks: 1, global_block_indices: [3], global_block_end_indices: [5]}
  input: *long
neighborhood:
  config:
    type: BlockSparseAttention
    pattern: {type: neighborhood, width: 16, radius: 1}
  input: *long
union:
  config:
    type: BlockSparseAttention
    pattern: {type: union, seed: 3, patterns: [{type: strided}, {type: bigbird, seed: 1}]}
  input: *long
