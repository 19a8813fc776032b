"""Writes the input of a trained model into an empty folder, without the cache.

Each request has `task`, `model` (a folder as a run saves it) and `output`. The functions below name its other keys.
With the key `adapter`, the tokenizer in that folder takes the place of the model's.
A request with the one key `fetch` asks instead for the folder of the model of that name, on which an adapter was tuned.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heddle.data import source
from heddle.data.adapter import join_text_files
from heddle.data.classifier import cut_to, write_texts
from heddle.data.files import files_below
from heddle.data.hub import fetch
from heddle.data.messages import BadInputError, blaming
from heddle.data.pixels import readable_images, write_images
from heddle.data.prompts import Prompt, PromptSpeller, prompt_of, records_in, text_of
from heddle.data.tokenizer import pretrained_tokenizer, require_tokenizers
from heddle.data.vocabulary import TokenizerVocabulary, Vocabulary

if TYPE_CHECKING:
    from PIL.Image import Image

Request = dict[str, Any]


def write_prompts(request: Request, folder: Path) -> None:
    """Takes `chat`, `system`, and either `prompt` or `path`, `encoding` and `text_column`."""
    model, vocabulary = Path(request["model"]), Vocabulary()
    if (model / "tokenizer.json").exists():
        require_tokenizers()
        vocabulary = TokenizerVocabulary(pretrained_tokenizer(model), model)
    prompts: Iterable[tuple[str, Prompt]]
    if "path" in request:
        records = source.read_each_file({"data": request}, lambda file: records_in(file, request["text_column"]))
        prompts = ((record.place, prompt_of(record, request["chat"])) for record in records)
    else:
        prompts = [(request.get("adapter", str(model)), request["prompt"])]
    speller, rows = PromptSpeller(vocabulary, model, request["chat"], request["system"]), []
    with (folder / "tokens.bin").open("wb") as tokens:
        for place, prompt in prompts:
            ids = speller.tokens(prompt, place)
            array("i", ids).tofile(tokens)
            rows.append({"place": place, "text": text_of(prompt), "length": len(ids)})
    if not rows:
        raise BadInputError(f"{request['path']} holds no prompt")
    (folder / "prompts.json").write_text(json.dumps(rows, ensure_ascii=False), "utf-8", errors="replace")
    vocabulary.save(folder, speller.turn_ends())


def write_rows(request: Request, folder: Path) -> None:
    """Takes `path`, `encoding`, `text_column` and `sequence_length`."""
    model = Path(request["model"])
    require_tokenizers()
    tokenizer = pretrained_tokenizer(model)
    cut_to(int(request["sequence_length"]), tokenizer, model)
    write_texts(source.unlabelled_texts({"data": request}), tokenizer, folder)
    if (folder / "lengths.bin").stat().st_size == 0:
        raise BadInputError(f"{request['path']} holds no text")


def padded(image: Image, multiple: int) -> Image:
    """Repeats the last column, and then the last row, until both sides are multiples."""
    width, height = (-(-side // multiple) * multiple for side in image.size)
    whole = image.crop((0, 0, width, height))
    column = image.crop((image.width - 1, 0, image.width, image.height))
    for x in range(image.width, width):
        whole.paste(column, (x, 0))
    row = whole.crop((0, image.height - 1, width, image.height))
    for y in range(image.height, height):
        whole.paste(row, (0, y))
    return whole


def write_pictures(request: Request, folder: Path) -> None:
    """Takes `path`, `side_multiple` and `max_positions`, which limits the code of an image."""
    path, names = source.path_of({"data": request}), []
    if not path.exists():
        raise BadInputError(f"there is no image or folder {path}")
    root, files = (path, files_below(path)) if path.is_dir() else (path.parent, [path])
    multiple = int(request["side_multiple"])
    max_pixels = float(request.get("max_positions", "inf")) * multiple**2

    def images() -> Iterator[Image]:
        for file, image in readable_images(files, None):
            if image.width * image.height > max_pixels:
                raise BadInputError(
                    f"{file} has {image.width} x {image.height} pixels, but the limit for this model on this device "
                    f"is {max_pixels:,.0f}; scale it down"
                )
            names.append({"name": str(file.relative_to(root)), "height": image.height, "width": image.width})
            yield padded(image, multiple)

    if write_images(images(), folder) == 0:
        raise BadInputError(f"{path} holds no image that can be read")
    # A file's name may hold bytes that are not UTF-8, which JSON cannot.
    (folder / "names.json").write_text(json.dumps(names, ensure_ascii=False), "utf-8", errors="replace")


def write_input(request: Request) -> Path:
    if "fetch" in request:
        return fetch(request["fetch"])
    write = {"language_modelling": write_prompts, "classification": write_rows, "autoencoder": write_pictures}
    folder = Path(request["output"])
    if "adapter" in request:
        request = request | {
            "model": join_text_files(Path(request["adapter"]), Path(request["model"]), folder / "model")
        }
    with blaming(None):
        write[request["task"]](request, folder)
    return folder
