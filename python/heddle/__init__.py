"""The Python side of Heddle."""
