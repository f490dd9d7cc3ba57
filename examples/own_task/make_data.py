"""Write scikit-learn's copy of the diabetes data (Efron, Hastie, Johnstone and Tibshirani, 2004) into data/."""

from pathlib import Path

from sklearn.datasets import load_diabetes

table = load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progression"})
Path("data").mkdir(exist_ok=True)
table[:350].to_csv("data/train.csv", index=False)
table[350:].to_csv("data/validation.csv", index=False)
