import io
import os
import stat
import tarfile
import zipfile

import pytest

from wellcar.base.errors import UserError
from wellcar.storage.archive import unpack


def tar(path, *members):
    """Each is (name, bytes), or (name, type, target)."""
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            if len(rest) == 2:
                info.type, info.linkname = rest
                archive.addfile(info)
            else:
                info.size, info.mode = len(rest[0]), 0o4700 if name.endswith(".sh") else 0o400
                archive.addfile(info, io.BytesIO(rest[0]))
    return path


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_links_become_copies_and_scripts_stay_executable(tmp_path):
    archive = tar(
        tmp_path / "a.tar.gz",
        ("latest", tarfile.SYMTYPE, "v1"),
        ("v1/chained", tarfile.SYMTYPE, "../hard"),
        ("./v1/run.sh", b"echo"),
        ("hard", tarfile.LNKTYPE, "v1/run.sh"),
        ("v1/up", tarfile.SYMTYPE, ".."),
        ("pipe", tarfile.FIFOTYPE, ""),
    )
    folder = unpack(archive, tmp_path / "out")
    assert contents(folder) == dict.fromkeys(
        ["v1/run.sh", "hard", "v1/chained", "latest/run.sh", "latest/chained"], b"echo"
    )
    assert not any(path.is_symlink() or path.is_fifo() for path in folder.rglob("*"))
    assert stat.S_IMODE((folder / "v1/run.sh").stat().st_mode) == 0o755


@pytest.mark.parametrize(
    "members",
    [
        [("../escaped", b"x")],
        [("a/../../escaped", b"x")],
        [("TMP/escaped", b"x")],
        [("up", tarfile.SYMTYPE, ".."), ("up/escaped", b"x")],
        [("copy", tarfile.SYMTYPE, "TMP/private")],
        [("copy", tarfile.LNKTYPE, "../private"), ("copy", b"x")],
        [("older/escaped", b"x")],
    ],
)
def test_nothing_outside_the_folder_is_written_or_read(tmp_path, members):
    (tmp_path / "private").write_text("mine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "older").symlink_to(tmp_path)
    placed = [[part.replace("TMP", str(tmp_path)) if isinstance(part, str) else part for part in m] for m in members]
    with pytest.raises(UserError, match="leads outside the archive"):
        unpack(tar(tmp_path / "a.tar", *placed), tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "out", "private"]
    assert (tmp_path / "private").read_text() == "mine"
    assert b"mine" not in contents(tmp_path / "out").values()


def test_a_zip_from_windows_unpacks_and_cannot_escape_either(tmp_path):
    for name, member in [("good.zip", "src\\net.py"), ("bad.zip", "..\\escaped")]:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "x")
    assert contents(unpack(tmp_path / "good.zip", tmp_path / "out")) == {"src/net.py": b"x"}
    with pytest.raises(UserError, match="leads outside"):
        unpack(tmp_path / "bad.zip", tmp_path / "out")


def test_a_plain_tar_that_ends_with_a_zip_is_still_a_tar(tmp_path):
    inner = io.BytesIO()
    with zipfile.ZipFile(inner, "w") as archive:
        archive.writestr("data.pkl", "x")
    folder = unpack(tar(tmp_path / "a.tar", ("model.pth", inner.getvalue())), tmp_path / "out")
    assert list(contents(folder)) == ["model.pth"]


@pytest.mark.parametrize("kept", [0, 5, 3000])
def test_a_download_that_was_cut_short_is_named(tmp_path, kept):
    archive = tar(tmp_path / "a.tar.gz", ("model.pth", os.urandom(9000)))
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"a\.tar\.gz is not a whole tar or zip"):
        unpack(archive, tmp_path / "out")
