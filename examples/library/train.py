"""Keep your own network, optimizer and DataLoader, and let wellcar run the loop: python train.py

Stop it at any moment and run it again: it goes on from its checkpoint. The data is scikit-learn's copy of
E. Alpaydin and C. Kaynak's handwritten digits.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import wellcar


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
train, validation = random_split(TensorDataset(torch.tensor(pixels / 16), torch.tensor(labels)), [0.8, 0.2])
network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

scores = wellcar.Trainer(checkpoint_dir="outputs/checkpoints").run(
    DataLoader(train, batch_size=64, shuffle=True),
    network,
    torch.optim.AdamW(network.parameters(), lr=0.01),
    nn.CrossEntropyLoss(),
    num_epochs=8,
    model_dir="outputs/model",
    validation=DataLoader(validation, batch_size=256),
    metrics={"accuracy": accuracy},
)
print(f"Validation accuracy: {scores['val_accuracy']:.3f}")
