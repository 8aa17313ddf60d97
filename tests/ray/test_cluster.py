import os
from importlib.util import find_spec

import pytest

from tests.ray import sealed


def test_every_test_passes_on_a_cluster_of_two_nodes():
    if not (find_spec("ray") and sealed.is_possible()):
        (pytest.fail if os.environ.get("RAY_REQUIRED") else pytest.skip)("needs Ray, and namespaces from `unshare`")
    done = sealed.run("--quiet", "--disable-warnings", "tests/ray/on_cluster.py", capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
