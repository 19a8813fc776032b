# Trains a Llama of width 1,024 from scratch in FP8, on the bytes of Python's standard library. It needs an Ada or a
# Hopper GPU, and downloads nothing. Add train.precision=bfloat16 to compare the speed and the loss.
task: language_modelling
model:
  family: llama
  layers: 6
  vocab_size: 256
  positions: 512
  mlp_width: 2816
  attention:
    embed_dim: 1024
    num_heads: 16
    num_kv_heads: 4
data:
  builtin: python_source
  tokenizer: bytes
  sequence_length: 512
  held_out: 0.05
train:
  steps: 800
  batch_size: 24
  learning_rate: 4.0e-4
  warmup_steps: 100
  weight_decay: 0.1
  precision: float8
  log_every: 200
  eval_batches: 32
