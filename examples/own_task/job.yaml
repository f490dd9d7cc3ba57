settings:
  source_dir: .
  task: task.py:RobustRegression
  target: progression
  epochs: 20
  lr: 0.005
channels:
  train: data/train.csv
  validation: data/validation.csv
