# Trains a small GPT-2 on the bytes of Python's language reference, with a learned bias for each head and distance.
task: language_modelling
model:
  layers: 2
  vocab_size: 256
  positions: 128
  dropout: 0
  attention:
    type: FusedAttentionWithLayerNorm
    embed_dim: 128
    num_heads: 2
    causal: true
    dropout: 0
    score: s + table[h, i - j]  # An index is clamped, so the distances from 31 on share an entry.
    tensors: {table: [2, 32]}
data:
  path: null  # your own text file
  tokenizer: bytes
  sequence_length: 128
train:
  steps: 600
  batch_size: 16
  learning_rate: 3.0e-3
  warmup_steps: 30
  log_every: 50
