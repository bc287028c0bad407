"""A hash of a model's names, shapes, dtypes and values, whatever files hold them."""

import hashlib
import math
from collections.abc import Iterable

from torchft.formats.weights import Weights, pieces, raw_bytes
from torchft.precision import dtype_name


def fingerprint(weights: Weights) -> str:
    return join_shares([hash_share(weights, 0, 1)])


def hash_share(weights: Weights, rank: int, ranks: int) -> list[bytes]:
    """The hashes of one rank's tensors. They are dealt out by size, so that the ranks finish together."""
    names = sorted(weights.shapes, key=lambda name: (math.prod(weights.shapes[name]), name))
    digests = []
    for name in names[rank::ranks]:
        digest = hashlib.sha256(
            f"{name} {list(weights.shapes[name])} {dtype_name(weights.dtypes[name])}".encode()
        )
        for rows in pieces(weights.shapes[name]):
            digest.update(raw_bytes(weights.read(name, rows)))
        digests.append(digest.digest())
    return digests


def join_shares(shares: Iterable[list[bytes]]) -> str:
    return hashlib.sha256(b"".join(sorted(digest for share in shares for digest in share))).hexdigest()
