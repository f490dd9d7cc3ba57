"""`resume_from`: take up this job's checkpoints from an earlier run's outputs, or else start from its model."""

import shutil
from pathlib import Path

from wellcar.job import console
from wellcar.storage.store import FolderStore, Store


def find_checkpoints(folder: Path, fingerprint: str) -> FolderStore | None:
    for depth in ("", "*/", "*/*/"):
        for manifest in folder.glob(f"{depth}{fingerprint}/step-*.json"):
            return FolderStore(str(manifest.parent))
    return None


def adopt_checkpoints(earlier: FolderStore, store: Store) -> None:
    """Copy them, unless this run has got to one of its own. The earlier run's journal stays its own."""
    if any(name.startswith("step-") and name.endswith(".json") for name in store.names()):
        return
    console.say(f"Copying this job's checkpoints from {earlier.location}.")
    names = [name for name in earlier.names() if name.startswith("step-")]
    for name in sorted(names, key=lambda name: name.endswith(".json")):
        with earlier.read(name) as source, store.write(name) as copy:
            shutil.copyfileobj(source, copy)
