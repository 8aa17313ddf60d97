"""Running Ray where it can reach nothing, and can leave nothing running.

    python -m tests.ray.sealed tests/ray/on_cluster.py    # the arguments go to pytest

Each of Ray's ways out is switched off below. The network namespace, which has only loopback, holds whatever a later
release adds, and counts the attempts. The process namespace ends with the tests, or with their parent.
"""

import fcntl
import os
import shlex
import socket
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]
UNSHARE = shlex.split("setpriv --pdeathsig KILL unshare --map-root-user --net --pid --fork --kill-child --mount-proc")
SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",  # Ray Data's reports and its Prometheus queries too
    "RAY_USAGE_STATS_REPORT_URL": "none:",  # Ray would still report that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: use loopback, and ask no public address for our own
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_enable_metrics_collection": "0",
}
_EQUAL_PRIORITY = {"RAY_worker_niceness": "0"}  # or Ray's workers starve beside other tests
_SET_FLAGS, _UP = 0x8914, 1


def is_possible():
    return subprocess.run(["env", *UNSHARE, "true"], capture_output=True).returncode == 0


def run(*arguments, **options):
    """Runs pytest there."""
    with TemporaryDirectory(prefix="ray") as home:  # a short path, since Ray's sockets are under it
        # Without this file the dashboard asks three clouds' metadata services where it is, even with reports off.
        # The only other such question is for TPUs, and on_cluster.py declares that there are none.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        environment = kept | SWITCHES | _EQUAL_PRIORITY | {"HOME": home, "TMPDIR": home}
        command = [*UNSHARE, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, **options)


def raise_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def unroutable():
    """How often anything here has tried an IPv4 address to which there is no route."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
