# Fine-tunes distilgpt2 on Python's language reference. Sized for two CPU cores.
task: language_modelling
model:
  pretrained: distilbert/distilgpt2  # a name on the Hugging Face hub, or a folder
data:
  path: null  # your own text file
train:
  steps: 40
  batch_size: 2
  learning_rate: 2.0e-4
  warmup_steps: 4
  log_every: 5
  eval_batches: 8
