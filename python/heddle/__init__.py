"""Heddle's operators as typed functions. Importing it also gives `transformers` `attn_implementation="heddle"`."""

import contextlib

from heddle.functions import *  # noqa: F403
from heddle.native import CONFIGS as CONFIGS

with contextlib.suppress(ImportError):  # transformers is optional
    import heddle.huggingface as huggingface  # noqa: F401
    from heddle.acceleration import accelerate as accelerate
