"""Writes the prepared files of the autoencoder: `pixels.bin` (RGB bytes), `sizes.json` and `hashes.bin`."""

from __future__ import annotations

import json
import mimetypes
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from heddle.data import Config, source
from heddle.data.held_out import hash_of
from heddle.data.messages import BadInputError, saving_warnings, warn
from heddle.data.readers.images import decode

if TYPE_CHECKING:
    from PIL.Image import Image


def is_named_as_image(file: Path) -> bool:
    kind, _ = mimetypes.guess_type(file.name)
    return kind is not None and kind.startswith("image/")


def readable_images(files: Iterable[Path], shorter_side: int | None) -> Iterator[tuple[Path, Image]]:
    """Skips the files that are no images, such as notes. An image that cannot be read is an error."""
    import PIL

    for file in files:
        try:
            image = decode(file, shorter_side)
        except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
            is_unknown = isinstance(error, PIL.UnidentifiedImageError)
            if is_named_as_image(file) or (file.is_file() and not is_unknown):
                cause = "it is damaged, or in a format that Pillow does not read" if is_unknown else error
                raise BadInputError(f"cannot read the image {file}: {cause}; convert it, or move it away") from error
            warn(f"skipped {file}: it is not an image")
        else:
            yield file, image


def write_images(images: Iterable[Image], folder: Path) -> int:
    """Returns their number."""
    sizes = []
    with (folder / "pixels.bin").open("wb") as stream:
        for image in images:
            stream.write(image.tobytes())
            sizes.append((image.height, image.width))
    (folder / "sizes.json").write_text(json.dumps(sizes))
    return len(sizes)


def write_source(config: Config, folder: Path, holds_one_out: bool = False) -> None:
    hashes = bytearray()

    def images() -> Iterator[Image]:
        for file, image in readable_images(source.image_files(config), int(config["data"]["image_size"])):
            hashes.extend(hash_of(file.read_bytes()))
            yield image

    count = write_images(images(), folder)
    (folder / "hashes.bin").write_bytes(hashes)
    if holds_one_out and count < 2:
        raise BadInputError(f"data.path: a run needs two images, one of them to hold out, but {count} can be read")
    if count == 0:
        raise BadInputError(f"data.path: {source.path_of(config)} holds no image that can be read")


def write_pixels(config: Config, folder: Path) -> None:
    """Reads the run's images, and writes them into `folder`."""
    with saving_warnings(folder):
        write_source(config, folder, holds_one_out=source.for_eval(config) is None)
        source.write_eval(config, folder, write_source)
