# Trains GPT-2 124M from scratch on the code of Python's standard library, on a GPU. It downloads nothing.
task: language_modelling
model:
  layers: 12
  vocab_size: 50257
  positions: 1024
  dropout: 0.1
  attention:
    type: FusedAttentionWithLayerNorm
    embed_dim: 768
    num_heads: 12
    causal: true
    dropout: 0.1
    backend: auto
data:
  builtin: python_source
  tokenizer: bpe  # trained on the text
  sequence_length: 1024
  held_out: 0.05
train:
  steps: 300
  batch_size: 16
  learning_rate: 6.0e-4
  warmup_steps: 60
  weight_decay: 0.1
  precision: bfloat16
  log_every: 25
