"""Decodes an image with Pillow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ASPECT = 4  # A longer panorama is cropped to its middle.


def decode(path: Path, shorter_side: int | None) -> Image:
    """Upright, in RGB, and on white where it is transparent. Without a `shorter_side` its size stays."""
    from PIL import Image, ImageOps

    if not path.is_file():
        raise OSError("it is not a regular file")
    with Image.open(path) as opened:
        if shorter_side is not None:
            opened.draft("RGB", (2 * shorter_side, 2 * shorter_side))
        image = ImageOps.exif_transpose(opened)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # A plain conversion would clip 16 bits to 8.
        image = image.convert("I").point(lambda value: value / 257)
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if shorter_side is None:
        return image
    width, height = (round(shorter_side * min(side / min(image.size), MAX_ASPECT)) for side in image.size)
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
