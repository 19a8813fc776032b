"""Fetches a run's pretrained model, and turns its data into the files that training reads."""

from typing import Any

Config = dict[str, Any]  # A run's resolved config, in which every scalar is a string or None.
