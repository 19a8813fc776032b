"""Finds a pretrained model on disk, or fetches it from the Hugging Face hub."""

import sys
from pathlib import Path

from heddle.data.messages import UNREACHABLE, BadInputError, say


def local_model(name: str) -> Path:
    """An earlier run's folder stands for its model."""
    is_run = not Path(name, "config.json").exists() and Path(name, "model").exists()
    return Path(name, "model") if is_run else Path(name)


def fetch(name: str) -> Path:
    """The folder of a model on disk or on the Hugging Face hub."""
    folder = local_model(name)
    if not folder.is_dir():
        from huggingface_hub import errors, snapshot_download

        try:
            wanted = ["config.json", "model*.safetensors*", "tokenizer*.json", "special_tokens_map.json"]
            folder = Path(snapshot_download(name, allow_patterns=wanted))
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise BadInputError(f"model.pretrained: '{name}' is neither a folder nor a model on the hub") from error
        except Exception as error:  # the hub's client lets those of its HTTP library through
            say(f"cannot download {name} from the hub: {str(error).splitlines()[0]}")
            sys.exit(UNREACHABLE)
    for needed in ("config.json", "tokenizer.json", "model.safetensors*"):
        if not any(folder.glob(needed)):
            raise BadInputError(f"model.pretrained: {name} has no {needed.rstrip('*')}")
    return folder.resolve()
