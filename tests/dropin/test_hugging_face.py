"""optimum and sentence-transformers, unmodified, give the same results under `install`, and are replayed."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.clients import with_exporter


def test_generation_embedding_and_ranking(target, tmp_path):
    command = [sys.executable, "-m", "tests.dropin.hugging_face", tmp_path, json.dumps(target)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=with_exporter(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shares = json.loads(done.stdout.splitlines()[-1])
    assert len(shares) == 6
    assert {name: share for name, share in shares.items() if isinstance(share, str) or share <= 0.9} == {}
