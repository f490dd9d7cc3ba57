"""Train on scikit-learn's breast cancer data, predict with the model, and list the run.

The data is the Wisconsin Diagnostic set, by Wolberg, Street and Mangasarian (UCI, CC BY 4.0).
"""

import shlex
import subprocess
import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

DATA = Path("outputs/demo-data")


def wellcar(*words: str) -> None:
    print(f"\n$ wellcar {shlex.join(words)}", flush=True)
    if code := subprocess.call([sys.executable, "-m", "wellcar", *words]):
        sys.exit(code)


def main() -> None:
    cancer = load_breast_cancer(as_frame=True)
    table = cancer.data.assign(diagnosis=cancer.target_names[cancer.target])
    train, test = train_test_split(table, test_size=0.2, random_state=0, stratify=table.diagnosis)
    DATA.mkdir(parents=True, exist_ok=True)
    train.to_csv(DATA / "train.csv", index=False)
    test.to_csv(DATA / "test.csv", index=False)
    test.drop(columns="diagnosis").head(5).to_csv(DATA / "new.csv", index=False)

    wellcar("train", "--train", f"{DATA}/train.csv", "--test", f"{DATA}/test.csv", "--target", "diagnosis")
    wellcar("predict", "outputs/latest/model", f"{DATA}/new.csv")
    wellcar("runs")


if __name__ == "__main__":
    main()
