"""Stage a job's channels in this process, with moto's S3 behind the faulty proxy."""

import contextlib
import tempfile
from pathlib import Path

from support.faulty_s3 import FaultyS3
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve
from wellcar.storage import s3 as s3_module


def serve_s3(monkeypatch):
    """The body of a fixture."""
    with FaultyS3() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        s3_module._connect.cache_clear()
        yield server
    s3_module._connect.cache_clear()


def staged(folder, *words, environ=None, **settings):
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    request = read_request([*words, *flags, "--output_dir", str(folder / "out")], environ or {})
    return resolve(request, Path(tempfile.mkdtemp(dir=folder)))


def disk_used(folder):
    """As `du` counts, while files may come and go. One that is renamed meanwhile counts once."""
    blocks = {}
    for path in (folder, *folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())
