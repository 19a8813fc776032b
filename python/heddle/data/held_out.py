"""Gives each row the number that decides whether it is held out. A prepared folder has them in `hashes.bin`."""

import hashlib


def hash_of(content: str | bytes) -> bytes:
    """A uint32 that depends on the row's content alone. Saved runs resume with these numbers, so they must stay."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.blake2b(data, digest_size=4).digest()
