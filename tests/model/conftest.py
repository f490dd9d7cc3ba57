import pytest
from sklearn.datasets import load_wine

from support.jobs import wellcar
from support.saved_models import save_line


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """Real rows, with a text label, a category, a gap and an id that must keep its zeros."""
    frame = load_wine(as_frame=True).frame.sample(frac=1, random_state=0).reset_index(drop=True)
    frame["grape"] = frame.pop("target").map({0: "barolo", 1: "grignolino", 2: "barbera"})
    frame["proline"] = frame["proline"].astype(int)
    frame.insert(0, "bottle", [f"{number:04}" for number in range(len(frame))])
    frame.insert(1, "cellar", ["north", "süd"] * (len(frame) // 2))
    frame.loc[[3, 150], "ash"] = None
    folder = tmp_path_factory.mktemp("wine")
    frame[:140].to_csv(folder / "train.csv", index=False)
    frame[140:].to_csv(folder / "test.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def trained(wine, tmp_path_factory):
    """The output folder of one real job."""
    folder = tmp_path_factory.mktemp("trained")
    data = {"train": wine / "train.csv", "test": wine / "test.csv", "target": "grape"}
    wellcar(cwd=folder, **data, hidden="96,48", epochs=12, batch_size=16, trackers="none", output_dir=folder / "out")
    return folder / "out"


@pytest.fixture(scope="session")
def line(tmp_path_factory):
    """The model of a user's task, which predicts 2x + 1."""
    return save_line(tmp_path_factory.mktemp("line"))
