"""Writes the prepared files of the autoencoder: `pixels.bin` (RGB bytes) and `sizes.json`."""

import json
from pathlib import Path

from heddle.data import Config, source
from heddle.data.messages import BadInputError, keeping_warnings, warn
from heddle.data.readers.images import decode


def write_pixels(config: Config, folder: Path) -> None:
    """Reads the run's images, and writes them into `folder`."""
    import PIL

    sizes = []
    with keeping_warnings(folder), (folder / "pixels.bin").open("wb") as stream:
        for file in source.image_files(config):
            try:
                image = decode(file, int(config["data"]["image_size"]))
            except PIL.UnidentifiedImageError:
                warn(f"skipped {file}: it is not an image in a format that Pillow reads")
            except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
                warn(f"skipped {file}: {error}")
            else:
                stream.write(image.tobytes())
                sizes.append((image.height, image.width))
        if len(sizes) < 2:
            raise BadInputError(
                f"data.path: a run needs two images, one of them to hold out, but {len(sizes)} can be read"
            )
    (folder / "sizes.json").write_text(json.dumps(sizes))
