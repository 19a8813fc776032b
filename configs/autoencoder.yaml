# Trains a small image autoencoder from scratch, on the photographs that scikit-image ships. A CPU will do.
task: autoencoder
model:
  pretrained: null  # an earlier run's folder, to go on from its weights
  halvings: 2
  code_channels: 8
  attention:
    type: SpatialAttention
    channels: 64
data:
  path: null  # your own folder of images
  image_size: 256
  crop_size: 64
  held_out: 0.25
train:
  steps: 400
  batch_size: 8
  learning_rate: 2.0e-3
  warmup_steps: 30
  log_every: 50
