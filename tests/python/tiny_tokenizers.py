"""Tiny tokenizers and models without weights, and the means to read what preparation makes with them."""

import itertools
import json
from array import array

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from heddle.data import hub
from heddle.data.prepare import prepare

CORPUS = ["What is a warp? It is the long thread. What is a weft? It crosses the warp.\nuser assistant model"] * 9
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start|>", "<|body|>", "<|eot|>", "<turn>", "<end_turn>"]


def byte_level():
    """A tokenizer like GPT-2's, which puts nothing before a text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece(is_old=False):
    """A tokenizer like Llama 2's, which puts <s> before a text. An old file spells spaces in its normalizer."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=[*SPECIAL, "<unk>"], show_progress=False))
    model = json.loads(trained.to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [*map(tuple, model["merges"])], byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    if is_old:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def write_model(folder, tokenizer, **settings):
    """The settings go into tokenizer_config.json."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").touch()
    return folder


def downloaded(name, with_weights=True):
    """Returns the folder of a real model on the hub, or skips the test."""
    try:
        return hub.fetch(name, with_weights=with_weights)
    except SystemExit:
        pytest.skip(f"{name} cannot be downloaded")


def write_json_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def prepared(path, model=None, task="language_modelling", config=None, **keys):
    """Prepares data as a run would, and returns the folder."""
    data = {"path": path, "encoding": "utf-8", "text_column": "text", "sequence_length": 16}
    data |= {"label_column": "label"} if task == "classification" else {"tokenizer": "pretrained" if model else "bytes"}
    sections = {"model": {"pretrained": model, "config": config, "vocab_size": 280}, "data": data | keys}
    spelt = {name: {key: value and str(value) for key, value in keys.items()} for name, keys in sections.items()}
    return prepare({"task": task} | spelt)


def integers(file):
    return array("i", file.read_bytes()).tolist()


def json_in(file):
    return json.loads(file.read_bytes())


def rows_in(folder, values=None):
    """Cuts the tokens, or other values that go with them, by lengths.bin."""
    values = integers(folder / "tokens.bin") if values is None else values
    bounds = [0, *itertools.accumulate(integers(folder / "lengths.bin"))]
    assert bounds[-1] == len(values)
    return [values[start:end] for start, end in itertools.pairwise(bounds)]


def examples_in(folder, pieces_folder=None):
    """Each example's text, with braces around the tokens that count."""
    pieces = json_in((pieces_folder or folder) / "pieces.json")
    examples = []
    for ids, marks in zip(rows_in(folder), rows_in(folder, (folder / "counted.bin").read_bytes()), strict=True):
        runs = itertools.groupby(zip(marks, ids, strict=True), key=lambda pair: pair[0])
        texts = ((mark, b"".join(bytes(pieces[token]) for _, token in run)) for mark, run in runs)
        examples.append(b"".join(b"{%s}" % text if mark else text for mark, text in texts).decode())
    return examples
