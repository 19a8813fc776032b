# Trains a Llama of SmolLM2's sizes from scratch on the code of Python's standard library, on a GPU. It downloads nothing.
task: language_modelling
model:
  family: llama
  layers: 30
  vocab_size: 49152
  positions: 2048
  mlp_width: 1536
  tie_embeddings: true
  attention:
    embed_dim: 576
    num_heads: 9
    num_kv_heads: 3
    rotary:
      theta: 100000
data:
  builtin: python_source
  tokenizer: bpe  # trained on the text
  sequence_length: 2048
  held_out: 0.05
train:
  steps: 300
  batch_size: 8
  learning_rate: 1.0e-3
  warmup_steps: 60
  weight_decay: 0.1
  precision: bfloat16
  log_every: 25
  eval_every: 100
