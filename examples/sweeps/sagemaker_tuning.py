"""SageMaker's own tuner, on the wellcar image. It needs `pip install 'wellcar[submit]'`.

Set the five names below, then: python sagemaker_tuning.py
"""

from sagemaker.estimator import Estimator
from sagemaker.tuner import CategoricalParameter, ContinuousParameter, HyperparameterTuner

import wellcar

IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/wellcar:0.1.0"
ROLE = "arn:aws:iam::123456789012:role/train"
BUCKET = "s3://my-bucket/churn"
TARGET = "churned"
# Optional: the ARN of a managed MLflow server, on which the trials gather under the tuning job's name.
MLFLOW = None


def main() -> None:
    estimator = Estimator(
        image_uri=IMAGE,
        role=ROLE,
        instance_type="ml.g5.xlarge",
        instance_count=1,
        output_path=f"{BUCKET}/runs",
        # All trials can share this prefix: each keeps to a folder of its own.
        checkpoint_s3_uri=f"{BUCKET}/checkpoints",
        use_spot_instances=True,
        max_run=3600,
        max_wait=7200,
        hyperparameters={"target": TARGET, "epochs": 20} | ({"mlflow_uri": MLFLOW} if MLFLOW else {}),
        disable_profiler=True,
    )
    tuner = HyperparameterTuner(
        estimator,
        objective_metric_name="val_loss",
        objective_type="Minimize",
        metric_definitions=wellcar.metric_definitions(),
        hyperparameter_ranges={
            "lr": ContinuousParameter(1e-4, 1e-1, scaling_type="Logarithmic"),
            "batch_size": CategoricalParameter([64, 256]),
        },
        max_jobs=8,
        max_parallel_jobs=2,
        early_stopping_type="Auto",
        base_tuning_job_name="churn",
    )
    tuner.fit({"train": f"{BUCKET}/train"}, wait=False)
    print(f"Started {tuner.latest_tuning_job.name}")


if __name__ == "__main__":
    main()
