# Trains GPT-2 124M from scratch on 16,384 tokens at a time, with block-sparse attention, on a GPU. It downloads nothing.
# Add model.sparse=null for the same run with dense attention.
task: language_modelling
model:
  layers: 12
  vocab_size: 50257
  positions: 16384
  dropout: 0
  attention:
    type: FusedAttentionWithLayerNorm
    embed_dim: 768
    num_heads: 12
    causal: true
    dropout: 0
  sparse:
    block_size: 128
    pattern:
      type: bigbird
      attention: unidirectional
      num_sliding_window_blocks: 15
      num_global_blocks: 1
      num_random_blocks: 3
      different_layout_per_head: true
data:
  builtin: python_source
  tokenizer: bpe  # trained on the text
  sequence_length: 16384
  held_out: 0.05
train:
  steps: 200
  batch_size: 1
  learning_rate: 6.0e-4
  warmup_steps: 40
  weight_decay: 0.1
  precision: bfloat16
  log_every: 25
