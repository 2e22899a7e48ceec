import json
import subprocess
import sys
from pathlib import Path


def test_damaged_files_give_only_images_and_input_errors():
    script = Path(__file__).with_name("fuzz_pixels.py")
    run = subprocess.run([sys.executable, script, "130"], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-300:]
    for name, outcomes in json.loads(run.stdout).items():
        assert outcomes.pop("refused") and set(outcomes) <= {"read"}, name
