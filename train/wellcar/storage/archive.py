"""Unpack tar and zip archives, without ever writing outside the folder.

Only folders and plain files are created, so no later member can be led astray by a link. (tarfile's own `filter`
is missing before Python 3.11.4.)
"""

import errno
import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from wellcar.base.errors import UserError

_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
# zipfile raises RuntimeError for a password, and its subclass NotImplementedError for an unknown compression.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, RuntimeError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ENDINGS) and path.is_file()


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack into `folder`, and return it. A link becomes a copy of what it points to, which must be in the archive."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with archive.open("rb") as file:
            # Not zipfile.is_zipfile: it says yes to a plain tar that ends with a zip, as model.pth is.
            zipped = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
        _copy_links((_unzip if zipped else _untar)(archive, folder), folder)
    except _Outside as error:
        raise UserError(
            f"{archive}: {error} leads outside the archive. Pack it again from inside its folder."
        ) from None
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{archive} is not a whole tar or zip archive: {reason}. Pack or download it again.") from None
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UserError(f"Cannot unpack {archive}: {error}.") from None
    return folder


class _Outside(Exception):
    pass


def _untar(archive: Path, folder: Path) -> dict[str, str]:
    links = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                _inside(folder, member.name).mkdir(parents=True, exist_ok=True)
            elif member.issym():
                links[member.name] = posixpath.join(posixpath.dirname(member.name), member.linkname)
            elif member.islnk():
                links[member.name] = member.linkname
            elif member.isfile() and (source := tar.extractfile(member)):
                _write(source, _inside(folder, member.name), member.mode)
    return links


def _unzip(archive: Path, folder: Path) -> dict[str, str]:
    links = {}
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16  # Windows writes backslashes.
            if name.endswith("/"):
                _inside(folder, name).mkdir(parents=True, exist_ok=True)
                continue
            with zipped.open(member) as source:
                if stat.S_ISLNK(mode):
                    links[name] = posixpath.join(posixpath.dirname(name), source.read(4096).decode(errors="replace"))
                else:
                    _write(source, _inside(folder, name), mode)
    return links


def _inside(folder: Path, name: str, shown: str | None = None) -> Path:
    # Resolved, because the folder may have held links before.
    path = (folder / posixpath.normpath(name)).resolve() if "\0" not in name else None
    if path is None or not path.is_relative_to(folder.resolve()):
        raise _Outside(shown or repr(name))
    return path


def _write(source: IO[bytes], path: Path, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(source, file, 1 << 20)
    if mode & stat.S_IXUSR:
        path.chmod(0o755)


def _copy_links(links: dict[str, str], folder: Path) -> None:
    """Links to files go first, so that a linked folder is copied with them. One that points nowhere is left out."""
    pending = {_inside(folder, name): _inside(folder, to, f"the link {name!r}") for name, to in links.items()}
    while ready := [link for link, target in pending.items() if target.is_file()]:
        for link in ready:
            link.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(pending.pop(link), link)
    for link, target in pending.items():
        if target.is_dir() and not link.is_relative_to(target):
            shutil.copytree(target, link, dirs_exist_ok=True)
