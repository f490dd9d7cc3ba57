# AzureML's own tuner, on the wellcar image.
# Set the image, the compute, the data and the target, then: az ml job create --file azureml_sweep.yaml
type: sweep
experiment_name: churn
compute: azureml:gpu-cluster

trial:
  environment: {image: "myregistry.azurecr.io/wellcar:0.1.0"}
  command: >-
    wellcar train --train ${{inputs.train}} --target '${{inputs.target}}' --epochs ${{inputs.epochs}}
    --checkpoint_dir ${{outputs.checkpoints}} --lr ${{search_space.lr}} --batch_size ${{search_space.batch_size}}
inputs:
  train: {type: uri_folder, path: "azureml://datastores/workspaceblobstore/paths/churn/train/"}
  target: churned
  epochs: 20
outputs:
  checkpoints: {type: uri_folder, mode: rw_mount}

sampling_algorithm: random
search_space:
  # AzureML takes the logarithms of the ends: this is 1e-4 to 1e-1.
  lr: {type: loguniform, min_value: -9.21, max_value: -2.30}
  batch_size: {type: choice, values: [64, 256]}
objective: {primary_metric: val_loss, goal: minimize}
# An interval is an epoch, since a trial logs val_loss once in each.
early_termination: {type: median_stopping, evaluation_interval: 1, delay_evaluation: 3}
limits: {max_total_trials: 8, max_concurrent_trials: 2, timeout: 7200}
