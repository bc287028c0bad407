"""Seeds derived from facts, so that no generator state needs saving."""

import hashlib


def derive_seed(*facts: int | str) -> int:
    """A 63-bit seed that depends on `facts` alone, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little") >> 1
