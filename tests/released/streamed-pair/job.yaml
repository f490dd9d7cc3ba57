settings:
  source_dir: project
  task: pair.py:Pair
  stream: train
  ema_decay: 0.8
  batch_size: 3
  epochs: 2
  keep_checkpoints: 1
  trackers: none
channels:
  train: data
