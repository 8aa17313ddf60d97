"""One memory limit for all the pieces of a model."""

from headrace.buckets.budget import Budget
from headrace.device.device import Device
from headrace.device.pool import Pools


class SharedBudget(Budget):
    """The session's budget. It counts the weights and programs of every piece, and lends them its pools."""

    def __init__(self, device: Device, limit: int | None, weight_bytes: int, building: Pools) -> None:
        super().__init__(device, limit, weight_bytes, building)
        self.shares: list[Share] = []

    def share(self, device: Device, limit: int | None, weight_bytes: int, building: Pools) -> "Share":
        self.shares.append(share := Share(self, device, limit, weight_bytes, building))
        return share

    def _taken(self) -> int:
        """Beyond the whole model's weights. Pieces that use the same weight each have a copy."""
        shares = list(self.shares)
        copies = max(0, sum(share.weight_bytes for share in shares) - self.weight_bytes)
        return copies + sum(share.program_bytes for share in shares)

    def room_for_programs(self) -> int:
        return super().room_for_programs() - self._taken()

    def held(self) -> dict[str, int]:
        held = super().held()
        held["device_bytes"] += self._taken()
        held["pinned_bytes"] += sum(share.building.pinned.held for share in list(self.shares))
        return held


class Share(Budget):
    """One piece's part of it."""

    def __init__(
        self, whole: SharedBudget, device: Device, limit: int | None, weight_bytes: int, building: Pools
    ) -> None:
        super().__init__(device, limit, weight_bytes, building)
        self._whole, self.building, self.pools = whole, building, whole.pools
        self.builds = False
        """Whether its piece is captured."""

    def room_for_programs(self) -> int:
        """A piece that has programs leaves an equal part to each that has none yet."""
        room, builders = self._whole.room_for_programs(), [share for share in self._whole.shares if share.builds]
        waiting = sum(not share.program_bytes for share in builders) if self.program_bytes else 0
        part = (room + sum(share.program_bytes for share in builders)) // max(1, len(builders))
        return max(min(room, 0), room - waiting * part)

    def close(self) -> None:
        self.weight_bytes = self.program_bytes = 0
        self.building.close()
