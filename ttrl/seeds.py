import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on `parts` alone, so that batching, sharding and resuming cannot change a draw."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
