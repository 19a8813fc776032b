"""Heddle's operators as typed functions. Importing it also gives `transformers` `attn_implementation="heddle"`."""

import importlib.util
import warnings

from heddle.functions import *  # noqa: F403
from heddle.native import CONFIGS as CONFIGS

if importlib.util.find_spec("transformers"):  # transformers is optional
    try:
        from transformers.utils.versions import require_version

        require_version("transformers>=5.4")
        import heddle.huggingface as huggingface  # noqa: F401
        from heddle.acceleration import accelerate as accelerate
    except ImportError as error:
        warnings.warn(f'heddle.accelerate and attn_implementation="heddle" are not available: {error}', stacklevel=2)
