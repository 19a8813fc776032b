task: autoencoder
model:
  pretrained: null
  halvings: 1
  code_channels: 2
  attention:
    type: SpatialAttention
    channels: 4
    num_heads: 1
    num_groups: 2
    eps: 1.0e-06
    context_channels: null
    dropout: 0.0
    scale: null
    backend: auto
data:
  path: images
  held_out: 0.25
  prepared: prepared/autoencoder
  image_size: 8
  crop_size: 4
train:
  steps: 4
  batch_size: 2
  accumulation_steps: 1
  learning_rate: 0.02
  warmup_steps: 1
  weight_decay: 0.01
  clip_norm: 1.0
  freeze: []
  seed: 0
  deterministic: false
  device: cpu
  precision: auto
  activation_checkpointing: false
  context_parallel: false
  log_every: 10
  eval_batches: 4
  output_dir: autoencoder
  overwrite: false
  checkpoint_every: 500
  keep_checkpoints: 2
  resume: false
