"""The autoencoder task, and the images that people really have."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from heddle.data import source
from heddle.data.messages import BadInputError
from heddle.data.pixels import write_pixels
from heddle.data.readers import images
from tiny_runs import CONFIGS

Image = pytest.importorskip("PIL.Image")

CONFIG = CONFIGS / "autoencoder.yaml"
BRIEF = ("data.image_size=32", "data.crop_size=16", "train.warmup_steps=5", "model.attention.channels=32")


def psnr_of(run):
    return [json.loads(line)["psnr"] for line in (run / "held_out.jsonl").read_text().splitlines()]


def test_a_run_raises_the_psnr_that_its_picture_shows_and_another_goes_on_from_it(finetune, tmp_path, device):
    pytest.importorskip("skimage")
    finetune(CONFIG, *BRIEF, "train.steps=250", f"train.device={device}", "train.output_dir=first")
    before, after = psnr_of(tmp_path / "first")
    assert after > before + 5
    originals, rebuilt = np.hsplit(np.asarray(Image.open(tmp_path / "first/reconstructions.png")) / 255, 2)
    assert -10 * np.log10(np.mean((originals - rebuilt) ** 2)) == pytest.approx(after, abs=0.05)

    settings = (*BRIEF, "model.pretrained=first", f"train.device={device}")
    finetune(CONFIG, *settings, "train.steps=1", "train.output_dir=second")
    assert psnr_of(tmp_path / "second")[0] == pytest.approx(after, abs=0.01)
    assert "the pretrained model has 8" in finetune(CONFIG, *settings, "model.code_channels=4", status=1).stderr


def test_a_file_that_is_no_image_is_named_and_skipped_in_every_run(finetune, tmp_path):
    folder = tmp_path / "mes photos/été"
    folder.mkdir(parents=True)
    for name in ("a.JPG", "b.png", "c.webp"):
        Image.effect_noise((60, 40), 50).save(folder / name)
    for name in ("notes.txt", ".DS_Store", "Thumbs.db"):
        (folder / name).write_text("no image")
    for _ in range(2):
        done = finetune(CONFIG, *BRIEF, "train.steps=1", "data.path=mes photos")
        skipped = [Path(line.split(": ")[1]).name for line in done.stderr.splitlines() if "skipped" in line]
        assert skipped == ["notes.txt"]
        assert sum(map(int, re.search(r"(\d) images to train on, (\d) held out", done.stdout).groups())) == 3


@pytest.mark.parametrize("name", ["cut.jpg", "cut", "phone.HEIC", "gone.png"])
def test_an_image_that_cannot_be_read_is_refused(tmp_path, name):
    folder = tmp_path / "photos"
    folder.mkdir()
    for good in ("a.jpg", "b.jpg"):
        Image.effect_noise((60, 40), 50).save(folder / good)
    if name == "gone.png":
        (folder / name).symlink_to("nowhere")
    else:
        (folder / name).write_bytes((folder / "a.jpg").read_bytes()[:700] if "cut" in name else b"\0\0\0\x18ftypheic")
    with pytest.raises(BadInputError, match=f"cannot read the image .*/{name}: "):
        write_pixels({"data": {"path": str(folder), "image_size": "8"}}, tmp_path)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 25700, "png", (100, 100, 100)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "tiff", (0, 255, 255)),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
    ],
)
def test_every_colour_mode_becomes_rgb(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / f"image.{suffix}")
    assert images.decode(tmp_path / f"image.{suffix}", 4).getpixel((2, 2)) == expected


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[274] = 6  # the orientation of a phone held upright
    Image.new("RGB", (80, 40)).save(tmp_path / "phone.jpg", exif=exif)
    assert images.decode(tmp_path / "phone.jpg", 10).size == (10, 20)


def test_too_few_images_are_an_error(tmp_path):
    with pytest.raises(BadInputError, match="is not a folder of images"):
        source.image_files({"data": {"path": str(tmp_path / "absent")}})
    with pytest.raises(BadInputError, match="needs two images"):
        write_pixels({"data": {"path": str(tmp_path), "image_size": "8"}}, tmp_path)
