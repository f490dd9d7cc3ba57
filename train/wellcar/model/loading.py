"""`wellcar.load`: a saved model, ready to predict from raw inputs."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from wellcar.model.description import open_model
from wellcar.model.inference import check_predicts, given_rows, predict_rows, read_inputs
from wellcar.model.restore import restore
from wellcar.storage.location import fetch


class Model:
    def __init__(self, location: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="wellcar-"))
        weakref.finalize(self, _remove, self._scratch, os.getpid())
        self._model = restore(open_model(os.fspath(location), self._scratch), self._scratch, settings)
        self.network = self._model.network
        """The torch module, in evaluation mode."""

    def predict(self, inputs: Any) -> pd.DataFrame:
        """A row for each input row: `prediction`, and whatever else the task gives.

        `inputs` is a path or s3:// location, a list of dicts, a dict of columns, a DataFrame or a pyarrow table.
        """
        if isinstance(inputs, str | os.PathLike):
            return self._predict_files(os.fspath(inputs))
        return self._predict_values(inputs)

    def _predict_values(self, inputs: Any) -> pd.DataFrame:
        check_predicts(self._model)
        frame = predict_rows(self._model, given_rows(self._model, inputs)).to_pandas()
        return frame.set_axis(inputs.index) if isinstance(inputs, pd.DataFrame | pd.Series) else frame

    def _predict_files(self, location: str) -> pd.DataFrame:
        check_predicts(self._model)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            path = fetch("input", location, Path(folder)).path
            parts = [predict_rows(self._model, rows) for rows in read_inputs(self._model, path)]
        return pa.concat_tables(parts, promote_options="permissive").to_pandas() if parts else self._predict_values([])


class MlflowModel(Model):
    """MLflow's server hands over whatever a client sent, so here text is a value and never a path."""

    def predict(self, inputs: Any) -> pd.DataFrame:
        return self._predict_values([inputs] if isinstance(inputs, str) else inputs)


def load(model_dir: str | os.PathLike[str], **settings: Any) -> Model:
    """Load a model folder, its archive, or an s3:// location of either. `settings` replace the saved ones.

    A user's task is code, and loading its model runs that code.
    """
    return Model(model_dir, settings)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's files alone.
        shutil.rmtree(folder, ignore_errors=True)
