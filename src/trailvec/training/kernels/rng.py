"""Counter-based random numbers: each is a hash of a key and a counter, independent of thread timing."""

import hashlib

import numpy as np

from trailvec.utils.jit import compile_inline


def derive_key(seed: int, *labels: object) -> int:
    """Return the int64 key of an independent random stream.

    Args:
        seed: The `seed` setting, or the key of a parent stream.
        *labels: Values that identify the stream. Their `repr` is hashed, so changing one changes the model.
    """
    digest = hashlib.sha256(repr((seed, *labels)).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


@compile_inline
def generate_random_bits(key: int, counter: int) -> int:
    """Return element `counter` of the SplitMix64 stream `key`, as an int64."""
    bits = np.uint64(key) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))  # type: ignore[return-value]


@compile_inline
def to_bounded_integer(bits: int, limit: int) -> int:
    """Return a uniform integer in [0, `limit`), computed from the high 32 of the random `bits`."""
    high_bits = np.uint64(bits) >> np.uint64(32)
    return np.int64(high_bits * np.uint64(limit) >> np.uint64(32))  # type: ignore[return-value]


@compile_inline
def to_unit_float(bits: int) -> float:
    """Return a uniform float in [0, 1), computed from the low 32 of the random `bits`."""
    return (bits & 0xFFFFFFFF) * 2.0**-32
