"""An ordinary SageMaker script, which imports nothing of wellcar. It reads CSV files whose last column is the class.

Its SM_* variables need wellcar's `aws` extra, on Linux. The data is Forina and others' wines (UCI, CC BY 4.0).

python -c "from sklearn.datasets import load_wine; load_wine(as_frame=True).frame.to_csv('wine.csv', index=False)"
wellcar train --script train.py --train wine.csv --epochs 30 -- --checkpoints {checkpoint_dir}
"""

import argparse
import os
import signal
import sys
from pathlib import Path

import pandas as pd
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--data", type=Path, default=os.environ.get("SM_CHANNEL_TRAIN"))
parser.add_argument("--model-dir", type=Path, default=os.environ.get("SM_MODEL_DIR"))
parser.add_argument("--checkpoints", type=Path, default="/opt/ml/checkpoints")
args = parser.parse_args()

table = pd.concat(map(pd.read_csv, sorted(args.data.glob("*.csv"))))
features = torch.tensor(table.iloc[:, :-1].to_numpy(), dtype=torch.float32)
labels = torch.tensor(pd.factorize(table.iloc[:, -1], sort=True)[0])
model = torch.nn.Sequential(
    torch.nn.BatchNorm1d(features.shape[1]), torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
)
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)

# Resuming is a script's own job.
checkpoint, done = args.checkpoints / "last.pt", 0
if checkpoint.exists():
    done, weights, moments = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
stops = []
signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))

while done < args.epochs and not stops:
    loss = torch.nn.functional.cross_entropy(model(features), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    done += 1
    print(f"## loss ##: {loss.item():.6f}")

args.checkpoints.mkdir(parents=True, exist_ok=True)
torch.save((done, model.state_dict(), optimizer.state_dict()), checkpoint)
torch.save(model.state_dict(), args.model_dir / "model.pth")
sys.exit(143 if stops else 0)
