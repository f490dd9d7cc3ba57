"""Images of more than 8 bits, files with flaws, and the images that a report names."""

import io
import struct
import zlib

import cv2
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from support.media import prepared
from wellcar.base.errors import UserError
from wellcar.data.images.decoding import UnreadableImage, decode, image_shape, warn_once
from wellcar.engine.review import Scored
from wellcar.tasks.image import pixels

# Each image is brighter than the one before it.
SHARES = np.random.default_rng(0).uniform(0, 0.5, (12, 8, 8, 3)) + np.linspace(0, 0.5, 12)[:, None, None, None]
LABELS = np.repeat(["dark", "light"], 6)
PHOTO = Image.fromarray((SHARES[6] * 255).astype(np.uint8)).resize((64, 48), Image.Resampling.BICUBIC)


@pytest.fixture(autouse=True)
def nothing_said_yet():
    warn_once.cache_clear()


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def save(folder, images, suffix, options=()):
    """By OpenCV, since Pillow writes no 16-bit colour."""
    if suffix == ".npz":
        folder.mkdir()
        np.savez(folder / "a.npz", x=images, y=LABELS)
        return
    for number, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / label / f"{number:02}{suffix}"), image[..., ::-1], list(options))


def seen(task):
    dataset = task.datasets()["train"]
    return np.array([dataset[index]["image"].permute(1, 2, 0) for index in range(len(dataset))])


PLAIN = (cv2.IMWRITE_TIFF_COMPRESSION, 1)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "channels", "suffix", "options"),
    [
        ("u2", 0, 1023, 1, ".png", ()),
        ("u2", 400, 4095, 1, ".tif", ()),
        ("u2", 0, 16383, 1, ".pgm", ()),
        ("u2", 30000, 30900, 1, ".tif", PLAIN),
        ("u2", 0, 4095, 3, ".png", ()),
        ("u2", 0, 4095, 3, ".tif", ()),
        ("u2", 0, 4095, 3, ".tif", PLAIN),
        ("u2", 0, 4095, 3, ".ppm", ()),
        ("i2", -1000, 3000, 1, ".tif", ()),
        ("i4", 0, 1e7, 1, ".tif", ()),
        ("u4", 0, 4e9, 1, ".tif", ()),
        ("f4", -2, 3, 1, ".tif", ()),
        ("f4", 0, 1e-4, 1, ".tif", ()),
        ("u2", 30000, 30900, 3, ".npz", ()),
        ("f8", -2, 3, 3, ".npz", ()),
        ("f4", 0, 1.5, 1, ".npz", ()),
    ],
)
@torch.no_grad()
def test_deep_values_keep_their_contrast_by_one_scale(tmp_path, capsys, dtype, low, high, channels, suffix, options):
    images = (low + SHARES[..., :channels] * (high - low)).astype(dtype)
    save(tmp_path / "data", images, suffix, options)
    task = prepared("image", tmp_path, {"train": tmp_path / "data"}, validation_fraction=0)
    black, white = task.state["levels"]
    np.testing.assert_allclose(seen(task), (images.astype(float) - black) * 255 / (white - black), atol=0.01)
    assert np.ptp(seen(task)) > 240
    assert task.state["model_format"] == 2
    model = task.model().eval()
    scored = task.loss(model, task.datasets()["train"].take(torch.arange(12))).output.softmax(1)[:, 1]
    for rows in (pa.concat_tables(task.read(tmp_path / "data")), pa.table({"image": images.tolist()})):
        np.testing.assert_allclose(task.predict(model, rows)["probability_light"], scored, atol=1e-5)
    assert "Warning" not in capsys.readouterr().err


def test_files_too_many_to_keep_get_the_same_scale(tmp_path, monkeypatch):
    save(tmp_path / "data", (SHARES * 4095).astype("u2"), ".png")
    kept = seen(prepared("image", tmp_path, {"train": tmp_path / "data"}))
    monkeypatch.setattr(pixels, "MOST_KEPT_BYTES", 0)
    np.testing.assert_array_equal(seen(prepared("image", tmp_path, {"train": tmp_path / "data"})), kept)


@pytest.mark.parametrize("code", [-9999, -3.4e38, np.nan, np.inf])
def test_a_code_for_no_data_takes_no_contrast(tmp_path, code):
    images = (SHARES[..., :1] * 3).astype("f4")
    images[:, 0] = code
    save(tmp_path / "data", images, ".tif")
    found = seen(prepared("image", tmp_path, {"train": tmp_path / "data"}, validation_fraction=0))
    assert np.ptp(found[:, 1:]) > 240 and np.abs(found).max() <= 510


def test_a_flat_spot_on_a_dark_field_is_no_code_but_a_stuck_pixel_is(tmp_path):
    images = (SHARES[..., :1] * 25).astype("u2")
    spots, stuck = images.copy(), images.copy()
    spots[::2, :3, :3], spots[1::2, :3, :3], stuck[:, 0, 0] = 1000, 4095, 4095
    for name, arrays, white in (("spots", spots, 4095), ("stuck", stuck, int(images.max()))):
        save(tmp_path / name, arrays, ".png")
        assert prepared("image", tmp_path, {"train": tmp_path / name}).state["levels"][1] == pytest.approx(white, abs=1)


def test_deep_images_beside_8_bit_ones_agree_with_them(tmp_path):
    save(tmp_path / "data", (SHARES * 0.7 * 4095).astype("u2"), ".png")
    Image.fromarray((SHARES[0] * 0.7 * 255).astype("u1")).save(tmp_path / "data/dark/00.png")
    found = seen(prepared("image", tmp_path, {"train": tmp_path / "data"}, validation_fraction=0))
    np.testing.assert_allclose(found, SHARES * 0.7 * 255, atol=1)


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (255, "f4"), (255, "u1"), (20, "u1")])
def test_arrays_on_a_usual_scale_need_no_levels(tmp_path, white, dtype):
    save(tmp_path / "data", (SHARES * white).astype(dtype), ".npz")
    state = prepared("image", tmp_path, {"train": tmp_path / "data"}).state
    assert state["levels"] is None and "model_format" not in state


def test_a_model_without_levels_reads_deep_images_as_it_always_did_and_says_so(capsys):
    image = encoded(Image.new("I;16", (8, 8), 257 * 3), "PNG")
    assert (pixels.from_cell(image, {"shape": [1, 8, 8], "white": None}) == 3).all()
    assert "nearly blank" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "value", "warning"), [("I;16", 40000, "far outside"), ("L", 90, "have 8 bits")])
def test_an_image_on_another_scale_than_the_models_draws_a_warning(capsys, mode, value, warning):
    pixels.from_cell(encoded(Image.new(mode, (8, 8), value), "PNG"), {"shape": [1, 8, 8], "levels": [400, 900]})
    assert warning in capsys.readouterr().err


PNG, JPEG = encoded(PHOTO, "PNG"), encoded(PHOTO, "JPEG")
PROGRESSIVE, RESTARTING = encoded(PHOTO, "JPEG", progressive=True), encoded(PHOTO, "JPEG", restart_marker_rows=1)
# Upside down, with text where a resolution should be.
ODD_EXIF = b"II*\0\x08\0\0\0" + struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 3, 282, 2, 4, b"abc", 0)


def with_chunk(name, content, wrong=0, at=33):
    checksum = zlib.crc32(name + content) ^ wrong
    return PNG[:at] + struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum) + PNG[at:]


FLAWED = {
    "no end marker": (JPEG[:-2], JPEG),
    "half an end marker": (JPEG[:-1], JPEG),
    "progressive, no end marker": (PROGRESSIVE[:-2], PROGRESSIVE),
    "short colour profile": (JPEG[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + JPEG[2:], JPEG),
    "bad checksum": (with_chunk(b"tEXt", b"a\0b", wrong=1), PNG),
    "large metadata": (with_chunk(b"zTXt", b"a\0\0" + zlib.compress(b"x" * (2 << 20))), PNG),
    "cut in its metadata": (with_chunk(b"tEXt", b"a\0" + b"b" * 99, at=-12)[:-50], PNG),
    "bad EXIF": (with_chunk(b"eXIf", b"nonsense"), PNG),
    "odd EXIF": (with_chunk(b"eXIf", ODD_EXIF), encoded(PHOTO.rotate(180), "PNG")),
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_a_file_whose_pixels_are_whole_is_read(flaw):
    flawed, sound = FLAWED[flaw]
    assert image_shape(flawed) == (3, 48, 64)
    np.testing.assert_array_equal(decode(flawed, (3, 48, 64)), decode(sound, (3, 48, 64)))


def test_a_tiff_in_lab_colours_reads_as_it_looks():
    grey = encoded(Image.merge("LAB", [Image.new("L", (8, 8), value) for value in (137, 128, 128)]), "TIFF")
    np.testing.assert_allclose(decode(grey, (3, 8, 8)), 128, atol=2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JPEG[:-100], "cut short"),
        (PROGRESSIVE[:-100], "cut short"),
        (RESTARTING[: RESTARTING.index(b"\xff\xd1")], "cut short"),
        (PNG[:-300], "cut short"),
        (JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit"),
        (cv2.imencode(".tif", SHARES[0, ..., 0])[1].tobytes(), "64-bit values.*NPY"),
        (encoded(PHOTO, "JPEG2000"), "JPEG 2000 image.*convert it"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99), "HEIC image.*convert it"),
        (b"<!DOCTYPE html><html>404", "web page"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_with_its_true_cause(data, cause):
    with pytest.raises(UnreadableImage, match=cause):
        decode(data, (3, 8, 8))


def test_a_job_that_began_by_skipping_a_flawed_file_goes_on_without_it(tmp_path):
    save(tmp_path / "data", (SHARES * 255).astype("u1"), ".png")
    (tmp_path / "data/dark/flawed.jpg").write_bytes(JPEG[:-2])
    new, old = (
        prepared("image", tmp_path, {"train": tmp_path / "data"}, skip_unreadable=True, validation_fraction=0)
        for _ in range(2)
    )
    del old.state["levels"]
    assert (len(seen(new)), len(seen(old))) == (13, 12)


def test_a_table_of_paths_is_read_for_predict_by_the_given_settings(tmp_path):
    save(tmp_path / "data", (SHARES * 255).astype("u1"), ".png")
    (table := tmp_path / "paths.txt").write_text("id:file\n1:data/dark/00.png\n")
    with pytest.raises(UserError):
        list(prepared("image", tmp_path, {"train": tmp_path / "data"}).read(table))
    [rows] = prepared("image", tmp_path, {"train": tmp_path / "data"}, separator=":").read(table)
    assert rows["path"].to_pylist() == ["data/dark/00.png"]


@pytest.mark.parametrize(("suffix", "kept"), [(".png", True), (".png", False), (".npz", True)])
def test_the_report_names_the_images_that_the_model_gets_wrong(tmp_path, monkeypatch, suffix, kept):
    images = (SHARES * 255).astype("u1")
    save(tmp_path / "data", images, suffix)
    monkeypatch.setattr(pixels, "MOST_KEPT_BYTES", kept << 30)
    task = prepared("image", tmp_path, {"train": tmp_path / "data"}, validation_fraction=0.5)
    held = task.datasets()["validation"]
    target = torch.stack([held[index]["label"] for index in range(len(held))])
    output = torch.eye(2)[target]
    output[-1] = 1 - output[-1]
    *_, worst = task.wellcar_review(Scored("validation", held, output, target, {}, None, lambda: True))
    [number] = np.flatnonzero((images == held[len(held) - 1]["image"].permute(1, 2, 0).numpy()).all((1, 2, 3)))
    assert worst["rows"] == [["light", "dark", f"a.npz[{number}]" if suffix == ".npz" else f"light/{number:02}.png"]]
