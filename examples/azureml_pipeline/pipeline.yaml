# Train, score on held-out data, and register the model only if it clears the bar.
# Set the image, the compute and the two paths, then: az ml job create --file pipeline.yaml
type: pipeline
display_name: churn
settings:
  default_compute: azureml:gpu-cluster

inputs:
  train: {type: uri_folder, path: "azureml://datastores/workspaceblobstore/paths/churn/train/"}
  test: {type: uri_folder, path: "azureml://datastores/workspaceblobstore/paths/churn/test/"}
  target: churned
  bar: test_roc_auc>=0.8
  name: churn

jobs:
  train:
    type: command
    environment: &wellcar {image: "myregistry.azurecr.io/wellcar:0.1.0"}
    command: >-
      wellcar train --train ${{inputs.train}} --target '${{inputs.target}}'
      --model_dir ${{outputs.model}} --checkpoint_dir ${{outputs.checkpoints}}
    inputs:
      train: ${{parent.inputs.train}}
      target: ${{parent.inputs.target}}
    outputs:
      model: {type: uri_folder}
      checkpoints: {type: uri_folder, mode: rw_mount}

  evaluate:
    type: command
    environment: *wellcar
    command: >-
      wellcar evaluate ${{inputs.model}} --test ${{inputs.test}} --require '${{inputs.bar}}'
      --output_dir ${{outputs.scores}}
    inputs:
      model: ${{parent.jobs.train.outputs.model}}
      test: ${{parent.inputs.test}}
      bar: ${{parent.inputs.bar}}
    outputs:
      scores: {type: uri_folder}

  # It takes the scores as an input, so it does not start unless the step above succeeds.
  register:
    type: command
    environment: *wellcar
    command: wellcar register ${{inputs.model}} --name '${{inputs.name}}' --metrics ${{inputs.scores}}
    inputs:
      model: ${{parent.jobs.train.outputs.model}}
      scores: ${{parent.jobs.evaluate.outputs.scores}}
      name: ${{parent.inputs.name}}
