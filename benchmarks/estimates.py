"""How close a dry run's estimate comes to a search's real time, and how well a budget is kept.

    python -m benchmarks.estimates --dataset D [--set KEY=VALUE]... [--budget-share 0.7]

It runs a dry run, the search, and then the search in a new home with a share of that time as its budget.
Times run from the command to its exit.
"""

import argparse
import json
import sys
import tempfile

from benchmarks.timed import run_timed


def search(given, *flags):
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "freqdiff", "search", "--dataset", given.dataset]
        command += ["--family", "power_law", "--home", home, "--local", "--json", *flags]
        timing = run_timed(command + [f"--set={change}" for change in given.set], echo=given.verbose)
    return timing.seconds, json.loads(next(line for line in timing.lines if line.startswith('{"')))


def outcome(result):
    seeds = len(result["duels"][0]["rival"]["scores"])
    return f"{len(result['trials'])} trials, {seeds} seeds, {result['verdict']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--budget-share", type=float, default=0.7)
    parser.add_argument("--verbose", action="store_true", help="print the commands' own output")
    given = parser.parse_args()

    seconds, plan = search(given, "--dry-run")
    expected, (least, most) = plan["estimated_seconds"], plan["estimated_range"]
    print(f"dry run: {seconds:.0f} s; it expects {expected} s ({least} to {most})", flush=True)
    real, result = search(given)
    print(f"search: {real:.0f} s ({outcome(result)}); the estimate is {expected / real - 1:+.0%}", flush=True)
    budget = round(given.budget_share * real)
    kept, result = search(given, f"--budget={budget}s")
    print(f"with a budget of {budget} s: {kept:.0f} s ({outcome(result)}), {kept / budget - 1:+.0%}")


if __name__ == "__main__":
    main()
