"""Finds and decodes a user's images."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from user_data import BadInputError

if TYPE_CHECKING:
    from PIL.Image import Image

LITTER = {"thumbs.db", "desktop.ini", "__macosx"}  # that file managers leave, besides hidden files
MAX_ASPECT = 4  # a longer panorama keeps its middle


class ImageFile(NamedTuple):
    path: Path
    version: tuple[int, int] | None  # its size and time, so that a cache notices a change


def image_file(path: Path) -> ImageFile:
    return ImageFile(path, (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None)


def find_images(folder: Path) -> list[ImageFile]:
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
    return [image_file(path) for path in sorted(paths)]


def warn(message: str) -> None:
    print(f"heddle: {message}", file=sys.stderr)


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


def write_pixels(files: list[ImageFile], shorter_side: int, folder: Path) -> None:
    """Writes `pixels.bin`, `sizes.json` and `skipped.json`."""
    import PIL

    sizes, skipped = [], []
    with (folder / "pixels.bin").open("wb") as stream:
        for file in files:
            try:
                image = decode(file.path, shorter_side)
            except PIL.UnidentifiedImageError:
                skipped.append(f"{file.path}: it is not an image in a format that Pillow reads")
            except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
                skipped.append(f"{file.path}: {error}")
            else:
                stream.write(image.tobytes())
                sizes.append((image.height, image.width))
    (folder / "sizes.json").write_text(json.dumps(sizes))
    (folder / "skipped.json").write_text(json.dumps(skipped))
    if len(sizes) < 2:
        report_skipped(folder)
        raise BadInputError(f"data.path: a run needs two images, one of them to hold out, but {len(sizes)} can be read")


def report_skipped(folder: Path) -> None:
    for line in json.loads((folder / "skipped.json").read_text()):
        warn(f"skipped {line}")
