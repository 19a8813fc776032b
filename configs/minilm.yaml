# Fine-tunes MiniLM to tell which of eight packages of Python's standard library a docstring comes from.
task: classification
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2  # or google-bert/bert-base-uncased, or a folder
  attention:
    type: FusedAttention
    dropout: 0.1
data:
  path: null  # your own CSV, TSV or JSON Lines file
  text_column: text
  label_column: label
  held_out: 0.2
train:
  steps: 200
  batch_size: 16
  learning_rate: 1.5e-4
  warmup_steps: 20
  log_every: 20
  eval_batches: 100
