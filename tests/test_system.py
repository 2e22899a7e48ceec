import psutil
import pytest

from freqdiff import system
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.settings.sections import RunSettings

GIB = 2**30


@pytest.mark.parametrize(
    ("variables", "memory"),
    [
        ({"CPUS_PER_TASK": "1", "CPUS_ON_NODE": "64", "MEM_PER_NODE": "1024"}, GIB),
        ({"CPUS_ON_NODE": "1", "MEM_PER_CPU": "512"}, GIB / 2),
    ],
)
def test_a_slurm_job_keeps_to_what_it_was_given(variables, memory, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (this_machine().cores, this_machine().memory_bytes) == (1, memory)


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 3 * GIB, "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 3 * GIB}),
    ],
)
def test_a_containers_memory_limit_lowers_the_trials_at_once(line, limits, tmp_path, monkeypatch):
    assert psutil.virtual_memory().total > 3 * GIB
    for name, content in {"own": line, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    assert this_machine().memory_bytes == 3 * GIB
    assert Placement.on([this_machine()], RunSettings(device="cpu")).slots == 1
