"""Finds and decodes a user's images."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data.messages import BadInputError, warn

if TYPE_CHECKING:
    from PIL.Image import Image

LITTER = {"thumbs.db", "desktop.ini", "__macosx"}  # that file managers leave, besides hidden files
MAX_ASPECT = 4  # a longer panorama keeps its middle


def find_images(folder: Path) -> list[Path]:
    """Every file in the folder and below it."""
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        raise BadInputError(f"data.path: {folder} is not a folder of images")
    paths = []
    for parent, folders, files in os.walk(
        folder, onerror=lambda error: warn(f"skipped {error.filename}: {error.strerror}")
    ):
        for names in (folders, files):
            names[:] = [name for name in names if not name.startswith(".") and name.lower() not in LITTER]
        paths += [Path(parent, name) for name in files]
    return sorted(paths)


def decode(path: Path, shorter_side: int) -> Image:
    """Upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    if not path.is_file():
        raise OSError("it is not a regular file")
    with Image.open(path) as opened:
        opened.draft("RGB", (2 * shorter_side, 2 * shorter_side))
        image = ImageOps.exif_transpose(opened)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # a plain conversion would clip 16 bits to 8
        image = image.convert("I").point(lambda value: value / 257)
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    width, height = (round(shorter_side * min(side / min(image.size), MAX_ASPECT)) for side in image.size)
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
