# Tunes a 7B chat model with LoRA over 4-bit weights, as in QLoRA. Sized for a GPU of 12 GB, and faster on a larger one.
task: language_modelling
model:
  pretrained: Qwen/Qwen2.5-7B-Instruct  # a name on the Hugging Face hub, or a folder
  quantize: nf4
  lora:
    rank: 16
data:
  path: null  # your own rows with `messages`, with `prompt` and `completion`, or with `text`
  builtin: python_questions
  sequence_length: 4096  # Examples are packed into rows of this many tokens, and longer ones are cut.
  held_out: 0.02
train:
  epochs: 1
  batch_size: 1
  learning_rate: 2.0e-4
  warmup_steps: 5
  log_every: 5
  eval_batches: 4
