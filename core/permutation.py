"""A shuffle of range(n) that is computed one index at a time, in constant memory."""

import hashlib
import math
import struct

_ROUNDS = 6
_MASK = (1 << 64) - 1


class Permutation:
    """A keyed Feistel network on a square grid that covers range(n).

    A result beyond n is fed in again until it lands inside, which keeps the map one to one. The
    order depends on nothing but `n` and `key`. It must never change between releases, because a
    resumed run relies on it.
    """

    def __init__(self, n: int, key: str) -> None:
        self._n = n
        # On a smaller grid, six rounds leave some orders visibly likelier than others.
        self._side = max(math.isqrt(n - 1) + 1, 8)
        digest = hashlib.blake2b(key.encode(), digest_size=8 * _ROUNDS).digest()
        self._keys: tuple[int, ...] = struct.unpack(f"<{_ROUNDS}Q", digest)

    def __call__(self, index: int) -> int:
        side = self._side
        while True:
            left, right = divmod(index, side)
            for key in self._keys:
                # Multiply and fold, with the two multipliers of SplitMix64.
                mixed = (right ^ key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _MASK
                left, right = right, (left + (mixed >> 16)) % side
            index = left * side + right
            if index < self._n:
                return index
