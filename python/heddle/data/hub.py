"""Finds a pretrained model on disk, or fetches it from the Hugging Face hub."""

import sys
from pathlib import Path

from heddle.data.messages import UNREACHABLE, BadInputError, say

# Beside config.json, the files of these patterns say how a model's text is tokenized and where it ends.
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
# A saved model also gets the files that say how the inputs of its towers are prepared.
SMALL_FILES = ("config.json", *TEXT_FILES, "*processor_config.json")
WEIGHT_FILES = "model*.safetensors*"
LOG_IN = "log in with `hf auth login` or HF_TOKEN"


def local_model(name: str) -> Path:
    """An earlier run's folder stands for its model, unless it is a model itself."""
    has_weights = any(Path(name, file).exists() for file in ("model.safetensors", "model.safetensors.index.json"))
    is_model = has_weights and Path(name, "config.json").exists()
    return Path(name) if is_model or not Path(name, "model/config.json").exists() else Path(name, "model")


def text_files_in(folder: Path) -> list[str]:
    """The names, relative to a model's folder, of its files that match `TEXT_FILES`."""
    return [str(file.relative_to(folder)) for pattern in TEXT_FILES for file in sorted(folder.glob(pattern))]


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except errors.GatedRepoError as error:
        advice = f"{LOG_IN}, and accept its terms on its page on the hub"
        raise BadInputError(f"model.pretrained: {name} is a gated model; {advice}") from error
    except errors.RepositoryNotFoundError as error:
        fault = f"'{name}' is neither a folder nor a model on the hub; if it is private, {LOG_IN}"
        raise BadInputError(f"model.pretrained: {fault}") from error
    except errors.HFValidationError as error:
        raise BadInputError(f"model.pretrained: '{name}' is neither a folder nor a model on the hub") from error
    except Exception as error:  # The hub's client lets those of its HTTP library through.
        say(f"cannot download {name} from the hub: {str(error).splitlines()[0]}")
        sys.exit(UNREACHABLE)


def fetch_files(name: str, needed: str, *optional: str, revision: str | None = None) -> Path:
    """Returns the model's folder, once it holds the files that match these patterns."""
    folder = local_model(name)
    if not folder.is_dir():
        folder = download(name, [needed, *optional], revision)
    if not any(folder.glob(needed)):
        raise BadInputError(f"model.pretrained: {name} has no {needed.replace('*', '')}")
    return folder.resolve()


def fetch_config(name: str) -> Path:
    return fetch_files(name, "config.json")


def fetch(name: str, with_tokenizer: bool = True, with_weights: bool = True) -> Path:
    """The weights come last, so that a model without the rest costs no long download."""
    if with_tokenizer:
        fetch_files(name, "tokenizer.json", *SMALL_FILES)
    return fetch_files(name, WEIGHT_FILES if with_weights else "config.json", *SMALL_FILES)


def fetch_weights(name: str, snapshot: Path) -> None:
    """Adds the weights to the folder that `fetch` has returned, which is named after its commit on the hub."""
    if fetch_files(name, WEIGHT_FILES, revision=snapshot.name) != snapshot:
        raise BadInputError(f"the hub's cache has moved since the data was prepared from {snapshot}; put it back")
