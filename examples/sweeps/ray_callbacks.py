"""Your own Ray Tune code, with wellcar's Trainer inside each trial. It needs `pip install 'wellcar[tune]'`.

The data is scikit-learn's copy of the UCI handwritten digits, by Alpaydin and Kaynak (CC BY 4.0).
"""

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import wellcar


def accuracy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output.argmax(1) == target).float().mean()


def trial(config: dict) -> None:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    train, validation = random_split(TensorDataset(torch.tensor(pixels / 16), torch.tensor(labels)), [0.8, 0.2])
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    callbacks = [
        wellcar.RayTuneReport({"score": "val_accuracy"}),
        wellcar.RayTuneCheckpoint("state.pt", every=2),
    ]
    wellcar.Trainer(callbacks=callbacks).run(
        DataLoader(train, batch_size=64, shuffle=True),
        network,
        torch.optim.Adam(network.parameters(), lr=config["lr"]),
        nn.CrossEntropyLoss(),
        num_epochs=8,
        validation=DataLoader(validation, batch_size=256),
        metrics={"accuracy": accuracy},
    )


if __name__ == "__main__":
    results = tune.Tuner(
        trial,
        param_space={"lr": tune.loguniform(1e-4, 1e-1)},
        tune_config=tune.TuneConfig(
            metric="score", mode="max", num_samples=8, scheduler=tune.schedulers.ASHAScheduler(), reuse_actors=True
        ),
        run_config=tune.RunConfig(failure_config=tune.FailureConfig(max_failures=1)),
    ).fit()
    print(results.get_best_result().config)
