"""The tokenizer and the chat templates that may lie in the folder of an adapter from peft."""

import shutil
import tempfile
from pathlib import Path

from heddle.data.chat.template import templates_of
from heddle.data.hub import text_files_in
from heddle.data.messages import BadInputError
from heddle.data.tokenizer import named_tokens, pretrained_tokenizer, require_tokenizers
from heddle.data.vocabulary import TokenizerVocabulary

# The text has what normalizers and pre-tokenizers treat in different ways. No number follows several blanks, since
# transformers itself changes how SmolLM2's tokenizer splits those.
SAMPLE = "The weaver's  Loom:\n\n\tall 12345 threads, d\u00e9j\u00e0 \u7e54 \U0001f9f5! "


def join_text_files(adapter: Path, base: Path, folder: Path) -> Path:
    """Fills a model's folder, without weights, in which the adapter's tokenizer takes the place of the base model's."""
    own = [name for name in text_files_in(adapter) if name != "generation_config.json"]
    # A whole tokenizer owes nothing to the base model's settings, but a chat template alone does.
    kept = ["tokenizer.json", "generation_config.json"] if "tokenizer_config.json" in own else text_files_in(base)
    for name, source in (dict.fromkeys(["config.json", *kept], base) | dict.fromkeys(own, adapter)).items():
        if (source / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    return folder


def behaviour_of(model: Path) -> dict[str, object]:
    """What a tokenizer does, rather than what its files say, since transformers rewrites those as it saves them."""
    tokenizer, templates = pretrained_tokenizer(model), templates_of(model)
    vocabulary = TokenizerVocabulary(tokenizer, model)
    written = {key: token for key, token in named_tokens(model).items() if any(key in t for t in templates.values())}
    return {
        "vocabulary": tokenizer.get_vocab(),
        "way to split a text": tokenizer.encode(SAMPLE + SAMPLE.join(sorted(vocabulary.added.values())[:8])).ids,
        "start or end token": (vocabulary.start, vocabulary.end, written),
        "chat template": templates,
    }


def require_same_tokenizer(adapter: Path, base: Path) -> Path:
    require_tokenizers()
    with tempfile.TemporaryDirectory() as scratch:
        own = behaviour_of(join_text_files(adapter, base, Path(scratch)))
    for aspect, value in behaviour_of(base).items():
        if own[aspect] != value:
            raise BadInputError(
                f"the tokenizer in {adapter} has another {aspect} than its base model's, which a run uses; put it in "
                "the place of the tokenizer in a copy of the base model's folder, and give that copy as "
                "model.pretrained and the adapter as train.initial_weights"
            )
    return adapter
