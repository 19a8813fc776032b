# Tunes SmolLM2 with LoRA to answer questions about Python's standard library. Sized for two CPU cores.
task: language_modelling
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # a name on the Hugging Face hub, or a folder
  lora:
    rank: 8
data:
  path: null  # your own rows with `messages`, with `prompt` and `completion`, or with `text`
  builtin: python_questions
  held_out: 0.02
train:
  steps: 40
  batch_size: 2
  learning_rate: 1.0e-3
  warmup_steps: 4
  log_every: 5
  eval_every: 20
  eval_batches: 2
