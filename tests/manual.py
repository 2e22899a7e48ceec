"""Runs the manual's commands as they are written, under a `quick` preset that takes a second."""

import shlex

from freqdiff import cli
from freqdiff.settings.presets import PRESETS
from tests.support import example, tiny_settings


def shrink_quick(monkeypatch):
    monkeypatch.setitem(PRESETS, "quick", tiny_settings(run__evaluations=1).model_dump())


def run_commands(page, number, *more):
    for line in example(page, "sh", number).replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert (program, cli.run([*words, *more])) == ("freqdiff", 0)
