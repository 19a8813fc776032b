# Trains a small GPT-2 from scratch on 2,048 bytes at a time, with block-sparse attention. It downloads nothing.
task: language_modelling
model:
  layers: 2
  vocab_size: 256
  positions: 2048
  dropout: 0
  attention:
    type: FusedAttentionWithLayerNorm
    embed_dim: 128
    num_heads: 2
    causal: true
    dropout: 0
  sparse:
    block_size: 32
    pattern:
      type: longformer
      attention: unidirectional
      num_sliding_window_blocks: 5
data:
  path: null  # your own text file
  tokenizer: bytes
  sequence_length: 2048
train:
  steps: 200
  batch_size: 2
  learning_rate: 3.0e-3
  warmup_steps: 20
  log_every: 25
