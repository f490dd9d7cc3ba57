"""Python runs this as a script starts. It waits for the script to import MLflow, and costs nothing until then."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_CLIENT = "mlflow.tracking._tracking_service.client"


class _WhenMlflowLoads:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("mlflow", _CLIENT):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_join(module: Any) -> None:
            load(module)
            try:
                if name == "mlflow":
                    importlib.import_module(_CLIENT)  # This fails if MLflow has moved its private client.
                else:
                    importlib.import_module("wellcar.script.mlflow_bridge").join(module.TrackingServiceClient)
            except (ImportError, AttributeError) as error:
                print(f"Warning: This process's MLflow calls do not join the job's run: {error}.", file=sys.stderr)

        loader.exec_module = load_and_join
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "WELLCAR_MLFLOW" in os.environ:
        sys.meta_path.insert(0, _WhenMlflowLoads())
    _run_the_one_that_this_hides()
