settings:
  source_dir: project
  task: tasks/line.py:Line
  loss_key: mse_loss
  lr: 0.1
  keep_checkpoints: 1
  trackers: none
channels:
  train: data.txt
