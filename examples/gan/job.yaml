settings:
  task: task.py:DigitsGan
  epochs: 60
  batch_size: 64
  lr: 0.001
  ema_decay: 0.99
channels:
  train: data/digits.npy
