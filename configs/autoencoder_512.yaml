# An image autoencoder whose middle is as wide as Stable Diffusion's: one head of 512 channels. It is meant for a GPU.
task: autoencoder
model:
  halvings: 3
  code_channels: 16
  attention:
    type: SpatialAttention
    channels: 512
data:
  path: null  # your own folder of images
  image_size: 384
  crop_size: 256
  held_out: 0.25
train:
  steps: 1000
  batch_size: 8
  learning_rate: 2.0e-4
  warmup_steps: 100
  log_every: 100
