settings:
  task: lm
  model: tiny
  precision: fp16
  micro_batch_size: 4
  lr: 0.01
  schedule: constant
  warmup: 0
  validation_fraction: 0
  log_every: 1
  keep_checkpoints: 1
  trackers: none
channels:
  train: data.jsonl
