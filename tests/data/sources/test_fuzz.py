import json
import subprocess
import sys

from tests.support import ROOT


def test_damaged_input_gives_only_results_and_input_errors(tmp_path):
    command = [sys.executable, "-m", "tests.data.sources.fuzz", str(tmp_path), "300"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).keys() == {
        *(f"{parser} read" for parser in ("shard_footer", "listing", "card", "address", "wait")),
        *(f"{parser} refused" for parser in ("shard_footer", "listing", "address")),
    }, done.stderr
