fused_defaults:
  config:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    num_kv_heads: null
    head_dim: null
    memory_dim: null
    bias: true
    output_projection: false
    output_bias: null
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
    alibi: false
    sinks: false
    tensors: null
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora: null
fused:
  config:
    type: FusedAttention
    embed_dim: 8
    num_heads: 4
    num_kv_heads: 2
    head_dim: 3
    bias: false
    output_projection: true
    causal: true
    keep_prob: 0.75
    scale: 0.4
    window_left: 3
    window_right: 1
    softcap: 2
    backend: chunked
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttention
    embed_dim: 8
    num_heads: 4
    num_kv_heads: 2
    head_dim: 3
    memory_dim: null
    bias: false
    output_projection: true
    output_bias: null
    causal: true
    dropout: 0.25
    scale: 0.4
    bottom_right: false
    window_left: 3
    window_right: 1
    softcap: 2.0
    score: null
    keep: null
    backend: chunked
    alibi: false
    sinks: false
    tensors: null
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora: null
fused_norm_defaults:
  config:
    type: FusedAttentionWithLayerNorm
    embed_dim: 8
    num_heads: 2
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttentionWithLayerNorm
    embed_dim: 8
    num_heads: 2
    num_kv_heads: null
    head_dim: null
    memory_dim: null
    bias: true
    output_projection: false
    output_bias: null
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
    alibi: false
    sinks: false
    tensors: null
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora: null
    norm_type: layer
    eps: 1.0e-05
fused_norm:
  config:
    type: FusedAttentionWithLayerNorm
    bias: true
    causal: false
    eps: 0.1
    embed_dim: 8
    num_heads: 4
    num_kv_heads: 2
    head_dim: 3
    output_projection: true
    keep_prob: 0.75
    scale: 0.4
    window_left: 3
    window_right: 1
    softcap: 2
    backend: chunked
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttentionWithLayerNorm
    embed_dim: 8
    num_heads: 4
    num_kv_heads: 2
    head_dim: 3
    memory_dim: null
    bias: true
    output_projection: true
    output_bias: null
    causal: false
    dropout: 0.25
    scale: 0.4
    bottom_right: false
    window_left: 3
    window_right: 1
    softcap: 2.0
    score: null
    keep: null
    backend: chunked
    alibi: false
    sinks: false
    tensors: null
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora: null
    norm_type: layer
    eps: 0.1
fused_norm_without_bias:
  config:
    type: FusedAttentionWithLayerNorm
    embed_dim: 8
    num_heads: 4
    num_kv_heads: 2
    head_dim: 3
    bias: false
    output_projection: true
    causal: true
    keep_prob: 0.75
    scale: 0.4
    window_left: 3
    window_right: 1
    softcap: 2
    backend: chunked
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttentionWithLayerNorm
    embed_dim: 8
    num_heads: 4
    num_kv_heads: 2
    head_dim: 3
    memory_dim: null
    bias: false
    output_projection: true
    output_bias: null
    causal: true
    dropout: 0.25
    scale: 0.4
    bottom_right: false
    window_left: 3
    window_right: 1
    softcap: 2.0
    score: null
    keep: null
    backend: chunked
    alibi: false
    sinks: false
    tensors: null
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora: null
    norm_type: layer
    eps: 1.0e-05
fused_rotary:
  config:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    causal: true
    output_projection: true
    output_bias: false
    qk_norm: rms
    qk_norm_eps: 0.1
    sinks: true
    lora:
      rank: 2
      alpha: 3
      targets: [q, v, out]
    rotary:
      theta: 50
      interleaved: true
      scaling: yarn
      factor: 2
      original_positions: 4
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    num_kv_heads: null
    head_dim: null
    memory_dim: null
    bias: true
    output_projection: true
    output_bias: false
    causal: true
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
    alibi: false
    sinks: true
    tensors: null
    qk_norm: rms
    qk_norm_eps: 0.1
    rotary:
      theta: 50.0
      fraction: 1.0
      interleaved: true
      scaling: yarn
      factor: 2.0
      original_positions: 4
      attention_factor: null
      beta_fast: 32.0
      beta_slow: 1.0
      truncate: true
    sparse: null
    lora:
      rank: 2
      alpha: 3.0
      dropout: 0.0
      targets: [q, v, out]
fused_alibi:
  config:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    alibi: true
    lora:
      targets: [qkv]
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    num_kv_heads: null
    head_dim: null
    memory_dim: null
    bias: true
    output_projection: false
    output_bias: null
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
    alibi: true
    sinks: false
    tensors: null
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora:
      rank: 8
      alpha: null
      dropout: 0.0
      targets: [qkv]
fused_expression:
  config:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    score: s + table[h, j]
    keep: j <= i + 1
    tensors:
      table: [2, 6]
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedAttention
    embed_dim: 8
    num_heads: 2
    num_kv_heads: null
    head_dim: null
    memory_dim: null
    bias: true
    output_projection: false
    output_bias: null
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: s + table[h, j]
    keep: j <= i + 1
    backend: auto
    alibi: false
    sinks: false
    tensors:
      table: [2, 6]
    qk_norm: null
    qk_norm_eps: 1.0e-06
    rotary: null
    sparse: null
    lora: null
norm_defaults:
  config:
    type: FusedNorm
    embed_dim: 8
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedNorm
    embed_dim: 8
    norm_type: layer
    eps: 1.0e-05
norm:
  config:
    type: FusedNorm
    embed_dim: 8
    norm_type: zero_centered_rms
    eps: 0.1
  input: [2, 6, 8]
  saved: true
  resolved:
    type: FusedNorm
    embed_dim: 8
    norm_type: zero_centered_rms
    eps: 0.1
mlp_defaults:
  config:
    type: FusedMlp
    embed_dim: 4
  input: [2, 6, 4]
  saved: true
  resolved:
    type: FusedMlp
    embed_dim: 4
    hidden_dim: null
    activation: gelu
    gated: false
    bias: true
    lora: null
mlp:
  config:
    type: FusedMlp
    embed_dim: 4
    hidden_dim: 6
    activation: silu
    gated: true
    bias: false
    lora:
      rank: 2
  input: [2, 6, 4]
  saved: true
  resolved:
    type: FusedMlp
    embed_dim: 4
    hidden_dim: 6
    activation: silu
    gated: true
    bias: false
    lora:
      rank: 2
      alpha: null
      dropout: 0.0
      targets: null
block_defaults:
  config:
    type: TransformerBlock
    attention:
      embed_dim: 4
      num_heads: 2
  input: [2, 6, 4]
  saved: true
  resolved:
    type: TransformerBlock
    attention:
      type: FusedAttention
      embed_dim: 4
      num_heads: 2
      num_kv_heads: null
      head_dim: null
      memory_dim: null
      bias: true
      output_projection: true
      output_bias: null
      causal: false
      dropout: 0.0
      scale: null
      bottom_right: false
      window_left: -1
      window_right: -1
      softcap: 0.0
      score: null
      keep: null
      backend: auto
      alibi: false
      sinks: false
      tensors: null
      qk_norm: null
      qk_norm_eps: 1.0e-06
      rotary: null
      sparse: null
      lora: null
    cross_attention: null
    mlp:
      type: FusedMlp
      embed_dim: 4
      hidden_dim: null
      activation: gelu
      gated: false
      bias: true
      lora: null
    norm_type: layer
    eps: 1.0e-05
    norm_placement: pre
    dropout: 0.0
block:
  config:
    type: TransformerBlock
    attention:
      embed_dim: 4
      num_heads: 2
      causal: true
      rotary:
        {}
    mlp:
      hidden_dim: 6
      gated: true
    norm_type: rms
    eps: 0.1
    norm_placement: sandwich
    dropout: 0.25
  input: [2, 6, 4]
  saved: true
  resolved:
    type: TransformerBlock
    attention:
      type: FusedAttention
      embed_dim: 4
      num_heads: 2
      num_kv_heads: null
      head_dim: null
      memory_dim: null
      bias: true
      output_projection: true
      output_bias: null
      causal: true
      dropout: 0.0
      scale: null
      bottom_right: false
      window_left: -1
      window_right: -1
      softcap: 0.0
      score: null
      keep: null
      backend: auto
      alibi: false
      sinks: false
      tensors: null
      qk_norm: null
      qk_norm_eps: 1.0e-06
      rotary:
        theta: 10000.0
        fraction: 1.0
        interleaved: false
        scaling: none
        factor: 1.0
      sparse: null
      lora: null
    cross_attention: null
    mlp:
      type: FusedMlp
      embed_dim: 4
      hidden_dim: 6
      activation: gelu
      gated: true
      bias: true
      lora: null
    norm_type: rms
    eps: 0.1
    norm_placement: sandwich
    dropout: 0.25
cross_entropy_defaults:
  config:
    type: LinearCrossEntropy
    embed_dim: 4
    classes: 7
  input: [6, 4]
  saved: true
  resolved:
    type: LinearCrossEntropy
    embed_dim: 4
    classes: 7
    ignore_index: -100
    reduction: mean
    softcap: 0.0
cross_entropy:
  config:
    type: LinearCrossEntropy
    embed_dim: 4
    classes: 7
    ignore_index: 2
    reduction: none
    softcap: 2
  input: [6, 4]
  saved: true
  resolved:
    type: LinearCrossEntropy
    embed_dim: 4
    classes: 7
    ignore_index: 2
    reduction: none
    softcap: 2.0
softmax_defaults:
  config:
    type: FusedSoftmax
  resolved:
    type: FusedSoftmax
    log: false
    causal: false
    scale: 1.0
    dropout: 0.0
softmax:
  config:
    type: FusedSoftmax
    causal: true
    scale: 2
    keep_prob: 0.5
  input: [2, 5, 5]
  saved: true
  resolved:
    type: FusedSoftmax
    log: false
    causal: true
    scale: 2.0
    dropout: 0.5
log_softmax:
  config:
    type: FusedSoftmax
    log: true
  input: [2, 5, 5]
  resolved:
    type: FusedSoftmax
    log: true
    causal: false
    scale: 1.0
    dropout: 0.0
spatial_defaults:
  config:
    type: SpatialAttention
    channels: 32
  resolved:
    type: SpatialAttention
    channels: 32
    num_heads: 1
    num_groups: 32
    eps: 1.0e-06
    context_channels: null
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
spatial:
  config:
    type: SpatialAttention
    channels: 8
    num_heads: 2
    num_groups: 4
    eps: 0.1
    keep_prob: 0.5
    scale: 0.3
    backend: chunked
  input: [1, 8, 2, 3]
  saved: true
  resolved:
    type: SpatialAttention
    channels: 8
    num_heads: 2
    num_groups: 4
    eps: 0.1
    context_channels: null
    causal: false
    dropout: 0.5
    scale: 0.3
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: chunked
spatial_cross:
  config:
    type: SpatialAttention
    channels: 8
    num_groups: 2
    context_channels: 3
    dropout: 0.25
  input: [1, 8, 2, 3]
  context: [1, 3, 5]
  saved: true
  resolved:
    type: SpatialAttention
    channels: 8
    num_heads: 1
    num_groups: 2
    eps: 1.0e-06
    context_channels: 3
    causal: false
    dropout: 0.25
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
sparse:
  config:
    type: BlockSparseAttention
    block_size: 32
    causal: true
    keep_prob: 0.5
    scale: 2
    backend: chunked
    pattern:
      type: dense
  input: [1, 2, 192, 2]
  saved: true
  resolved:
    type: BlockSparseAttention
    block_size: 32
    pattern:
      type: dense
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: true
    dropout: 0.5
    scale: 2.0
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: chunked
literal:
  config:
    type: BlockSparseAttention
    pattern:
      type: literal
      layout: [x.., .x., x.x]
  input: [1, 2, 48, 2]
  saved: true
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: literal
      layout: [x.., ".x.", x.x]
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
token_mask:
  config:
    type: BlockSparseAttention
    pattern:
      type: token_mask
      mask:
        - [1, 0]
        - [0, 0]
  input: [1, 1, 2, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: token_mask
      mask: [x., ".."]
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
dense_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: dense
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: dense
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
sliding_window_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: sliding_window
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: sliding_window
      num_sliding_window_blocks: 3
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
strided_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: strided
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: strided
      num_sliding_window_blocks: 3
      stride: 4
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
fixed_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: fixed
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: fixed
      num_local_blocks: 4
      num_global_blocks: 1
      horizontal_global_attention: false
      num_different_global_patterns: 1
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
variable_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: variable
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: variable
      local_window_blocks: [4]
      global_block_indices: [0]
      global_block_end_indices: []
      horizontal_global_attention: false
      num_random_blocks: 0
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
bigbird_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: bigbird
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: bigbird
      num_sliding_window_blocks: 3
      num_global_blocks: 1
      num_random_blocks: 1
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
longformer_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: longformer
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: longformer
      num_sliding_window_blocks: 3
      global_block_indices: [0]
      global_block_end_indices: []
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
neighborhood_defaults:
  config:
    type: BlockSparseAttention
    pattern:
      type: neighborhood
      width: 8
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: neighborhood
      width: 8
      radius: 3
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
sliding_window:
  config:
    type: BlockSparseAttention
    pattern:
      type: sliding_window
      num_sliding_window_blocks: 5
      attention: unidirectional
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: sliding_window
      num_sliding_window_blocks: 5
      attention: unidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
strided:
  config:
    type: BlockSparseAttention
    pattern:
      type: strided
      num_sliding_window_blocks: 1
      stride: 3
      different_layout_per_head: true
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: strided
      num_sliding_window_blocks: 1
      stride: 3
      attention: bidirectional
      different_layout_per_head: true
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
fixed:
  config:
    type: BlockSparseAttention
    pattern:
      type: fixed
      num_local_blocks: 6
      num_global_blocks: 2
      horizontal_global_attention: true
      num_different_global_patterns: 2
      different_layout_per_head: true
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: fixed
      num_local_blocks: 6
      num_global_blocks: 2
      horizontal_global_attention: true
      num_different_global_patterns: 2
      attention: bidirectional
      different_layout_per_head: true
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
variable:
  config:
    type: BlockSparseAttention
    pattern:
      type: variable
      local_window_blocks: [1, 3]
      global_block_indices: [2]
      global_block_end_indices: [4]
      horizontal_global_attention: true
      num_random_blocks: 1
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: variable
      local_window_blocks: [1, 3]
      global_block_indices: [2]
      global_block_end_indices: [4]
      horizontal_global_attention: true
      num_random_blocks: 1
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
bigbird:
  config:
    type: BlockSparseAttention
    pattern:
      type: bigbird
      num_sliding_window_blocks: 1
      num_global_blocks: 2
      num_random_blocks: 2
      seed: 7
      different_layout_per_head: true
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: bigbird
      num_sliding_window_blocks: 1
      num_global_blocks: 2
      num_random_blocks: 2
      attention: bidirectional
      different_layout_per_head: true
      seed: 7
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
longformer:
  config:
    type: BlockSparseAttention
    pattern:
      type: longformer
      num_sliding_window_blocks: 1
      global_block_indices: [3]
      global_block_end_indices: [5]
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: longformer
      num_sliding_window_blocks: 1
      global_block_indices: [3]
      global_block_end_indices: [5]
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
neighborhood:
  config:
    type: BlockSparseAttention
    pattern:
      type: neighborhood
      width: 16
      radius: 1
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: neighborhood
      width: 16
      radius: 1
      attention: bidirectional
      different_layout_per_head: false
      seed: 0
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
union:
  config:
    type: BlockSparseAttention
    pattern:
      type: union
      seed: 3
      patterns:
        - type: strided
        - type: bigbird
          seed: 1
  input: [1, 2, 192, 2]
  resolved:
    type: BlockSparseAttention
    block_size: 16
    pattern:
      type: union
      patterns:
        - type: strided
          num_sliding_window_blocks: 3
          stride: 4
          attention: bidirectional
          different_layout_per_head: false
          seed: 0
        - type: bigbird
          num_sliding_window_blocks: 3
          num_global_blocks: 1
          num_random_blocks: 1
          attention: bidirectional
          different_layout_per_head: false
          seed: 1
      attention: bidirectional
      different_layout_per_head: false
      seed: 3
    causal: false
    dropout: 0.0
    scale: null
    bottom_right: false
    window_left: -1
    window_right: -1
    softcap: 0.0
    score: null
    keep: null
    backend: auto
