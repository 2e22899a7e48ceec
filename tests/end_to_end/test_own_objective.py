"""The manual's search over a user's own loop, as a script, with real Ray."""

import sys

from tests.support import TINY, example

SMALLER = {
    'preset="quick"': f"settings={{'eval': {TINY['eval']}}}",
    "range(1, 401)": "range(1, 3)",
    "step % 200": "step % 1",
    "(16,)": "(2,)",
    "n=200, steps=14": "n=4, steps=2",
    "trials=8": "trials=2, settings={'confirm.seeds': 2, 'run.cores': 1}",
    "print(result.operator, result.verdict, result.model_uri)": "print(json.dumps(result.as_json()))",
}


def test_the_manuals_own_loop_is_searched_and_confirmed(shell):
    script = "import json\n" + example("own-loop.md", "python", 1)
    for written, smaller in SMALLER.items():
        assert written in script
        script = script.replace(written, smaller)
    (shell.folder / "mine.py").write_text(script)
    result = shell.start(sys.executable, "mine.py").result()
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 2
    assert all(trial["score"] == trial["fid"] > 0 for trial in result["trials"])
    assert len(set(result["duels"][0]["challenger"]["scores"])) == 2
    assert [step for step, _ in shell.runs()["trial-001"]["curves"]["kid"]] == [1, 2]
