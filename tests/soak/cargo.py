"""Objects that check themselves, at the price of one `memcmp`.

Each is a slice of one table of noise, and its *key* is where that slice starts. The key is in the
low bits of the first word, and decides the length.
"""

import numpy as np

from support import MIB

BANDS, KEYS_PER_BAND = 64, 1 << 14
KEYS = BANDS * KEYS_PER_BAND
LARGEST_BYTES = 3 * MIB


def _noise():
    count = KEYS + LARGEST_BYTES // 8
    words = np.random.default_rng(0).integers(1 << 40, size=count, dtype=np.uint64)
    return (words << np.uint64(24) | np.arange(count, dtype=np.uint64)).tobytes()


_BYTES = _noise()
_WORDS = np.frombuffer(_BYTES, np.uint64)
# The longest in each band, in words. The others are up to an eighth shorter.
_LONGEST = [int(words) for words in np.geomspace(1, LARGEST_BYTES // 8, BANDS)]


class Fault(Exception):
    """A broken promise. Its text starts with the kind: wrong bytes, hang, leak, and so on."""


def bands_between(least_bytes, most_bytes):
    return [band for band, words in enumerate(_LONGEST) if least_bytes <= 8 * words <= most_bytes]


def length_of(key):
    longest = _LONGEST[key // KEYS_PER_BAND]
    return longest - key % (longest // 8 + 1)


def noise(key, length=None):
    return _WORDS[key : key + (length or length_of(key))]


def key_of(array):
    key = array.item(0) & 0xFFFFFF
    if key >= KEYS:
        raise Fault(f"wrong bytes: {array.nbytes} bytes start with {array[:4]}, which is no key")
    return key


def check(array, key, what):
    if _BYTES.startswith(array, 8 * key):
        return
    seen = array.copy()
    wrong = np.flatnonzero(seen != noise(key, len(seen)))
    if not len(wrong):
        raise Fault(f"wrong bytes: {what} with key {key} changed, and changed back")
    raise Fault(
        f"wrong bytes: {len(wrong)} of the {len(seen)} words of {what} with key {key}. "
        f"Word {wrong[0]} is {seen[wrong[0]]:#x}, not {_WORDS[key + wrong[0]]:#x}"
    )


def check_whole(array, key, what):
    if len(array) != length_of(key):
        raise Fault(f"wrong bytes: {what} with key {key} has {len(array)} words")
    check(array, key, what)
