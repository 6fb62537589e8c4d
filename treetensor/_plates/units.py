"""Sets of size-1 plates.

Step t of a sampled rollout carries t of them, so a set for each value would take quadratic time
and memory. Related sets share one append-only log of plates instead, and each is a bit mask.
"""

import threading
from collections.abc import Iterable

from torch.compiler import is_compiling

from treetensor._plates.plate import Plate, unify

# Smaller sets are copied, so that a long-lived value's log does not collect others' plates.
_SHARE_FROM = 8
_APPENDING = threading.Lock()


def set_bits(mask: int) -> list[int]:
    """The positions of the ones in `mask`, from the highest down."""
    positions = []
    while mask:
        positions.append(mask.bit_length() - 1)
        mask ^= 1 << positions[-1]
    return positions


class Units:
    __slots__ = ("log", "mask", "positions")

    def __init__(self, log: list[Plate], positions: dict[str, int], mask: int) -> None:
        self.log, self.positions, self.mask = log, positions, mask

    @staticmethod
    def of(plates: Iterable[Plate]) -> "Units":
        log = list(plates)
        return Units(log, {plate.name: i for i, plate in enumerate(log)}, (1 << len(log)) - 1)

    def plates(self) -> list[Plate]:
        return [self.log[i] for i in reversed(set_bits(self.mask))]

    def get(self, name: str) -> Plate | None:
        position = self.positions.get(name)
        return self.log[position] if position is not None and self.mask >> position & 1 else None

    def without(self, names: Iterable[str]) -> "Units":
        mask = self.mask
        for name in names:
            if name in self.positions:
                mask &= ~(1 << self.positions[name])
        return Units(self.log, self.positions, mask) if mask else NO_UNITS

    def union(self, other: "Units") -> "Units":
        if not other.mask or not self.mask:
            return self if self.mask else other
        if self.log is other.log:
            return Units(self.log, self.positions, self.mask | other.mask)
        large, small = (self, other) if len(self.log) >= len(other.log) else (other, self)
        added = small.plates()
        if len(large.log) >= _SHARE_FROM and not is_compiling():
            shared = large._extended(added)
            if shared is not None:
                return shared
        plates = {plate.name: plate for plate in large.plates()}
        for plate in added:
            plates[plate.name] = unify(plates.get(plate.name, plate), plate)
        return Units.of(plates.values())

    def _extended(self, plates: list[Plate]) -> "Units | None":
        """This set and `plates` on the same log, unless it has other plates of their names."""
        mask = self.mask
        with _APPENDING:
            for plate in plates:
                position = self.positions.get(plate.name)
                if position is None:
                    self.log.append(plate)
                    position = self.positions[plate.name] = len(self.log) - 1
                elif self.log[position] != plate:
                    return None
                mask |= 1 << position
        return Units(self.log, self.positions, mask)


NO_UNITS = Units([], {}, 0)
