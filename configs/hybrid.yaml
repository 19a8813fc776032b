# Trains a small hybrid of Qwen3.5's kind from scratch on bytes: three Gated DeltaNet layers, and then one of attention.
# The run downloads nothing.
task: language_modelling
model:
  family: qwen3_5_text
  layers: 4
  vocab_size: 256
  positions: 256
  mlp_width: 256
  tie_embeddings: true
  attention: {embed_dim: 128, num_heads: 2, num_kv_heads: 1, head_dim: 64}
  linear_attention: {num_heads: 2, num_key_heads: 2, head_dim: 64, value_head_dim: 64}
data:
  path: null  # your own text file
  tokenizer: bytes
  sequence_length: 256
train:
  steps: 400
  batch_size: 4
  learning_rate: 3.0e-3
  warmup_steps: 30
  log_every: 50
