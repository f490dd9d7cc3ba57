# `make demo` writes this data. Then: wellcar tune examples/sweeps/job.yaml
settings: {target: diagnosis, epochs: 27}
channels:
  train: ../../outputs/demo-data/train.csv
  test: ../../outputs/demo-data/test.csv
sweep:
  trials: 8
  grace_epochs: 3
  space:
    lr: {loguniform: [1e-4, 1e-1]}
    dropout: {uniform: [0, 0.5]}
    hidden: [[32], [128, 128]]
