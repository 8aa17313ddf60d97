"""How a session's memory limit is shared out."""

from headrace.device.device import PINNED_LIMIT, Device
from headrace.device.pool import Pools
from headrace.errors import InputError
from headrace.shapes.specs import format_bytes

LARGEST_REQUEST = 2 << 30
"""Unless `memory_limit` says otherwise."""
_LEAST_ROOM = 1 << 20


class Budget:
    """After the weights, a quarter for requests' device memory, up to a quarter pinned, and the rest for programs."""

    def __init__(self, device: Device, limit: int | None, weight_bytes: int, building: Pools) -> None:
        self.weight_bytes, self._building = weight_bytes, building
        self.limit = limit or weight_bytes + device.driver.memory()[1] // 2
        self._room = self.limit - weight_bytes
        if self._room < _LEAST_ROOM:
            raise InputError(
                f"memory_limit of {format_bytes(self.limit)} leaves no room for a request; "
                f"this model needs more than {format_bytes(weight_bytes + _LEAST_ROOM)}"
            )
        # A request is in pinned and in device memory at once.
        self.largest_request = self._room // 2 if limit else LARGEST_REQUEST
        self.name = f"memory_limit of {format_bytes(self.limit)}" if limit else "the default limit"
        self.pools = Pools(device, self._room // 4, min(PINNED_LIMIT, self._room // 4))
        self.program_bytes = 0

    def room_for_programs(self) -> int:
        """Negative when some must go."""
        pools = (self.pools.device, self.pools.pinned)
        return self._room - self.program_bytes - sum(max(pool.held, pool.limit) for pool in pools)

    def held(self) -> dict[str, int]:
        return {
            "device_bytes": self.weight_bytes + self.program_bytes + self.pools.device.held,
            "pinned_bytes": self.pools.pinned.held + self._building.pinned.held,
        }

    def close(self) -> None:
        self.weight_bytes = self.program_bytes = 0
        self.pools.close()
        self._building.close()
