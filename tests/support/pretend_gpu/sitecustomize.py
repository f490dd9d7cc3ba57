"""With this folder on PYTHONPATH and on PATH, every process that imports torch finds PRETEND_GPUS GPUs."""

import importlib.machinery
import runpy
import sys
from pathlib import Path


class AfterTorch:
    """A process that does not import torch, such as the supervisor, is left as it is."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_pretend(module):
            load(module)
            importlib.import_module("pretend.install").install()

        spec.loader.exec_module = load_and_pretend
        return spec


sys.meta_path.insert(0, AfterTorch())
# Python loads only the first sitecustomize on its path.
if (guard := Path(__file__).parents[1] / "guard" / "sitecustomize.py").exists():
    runpy.run_path(str(guard))
