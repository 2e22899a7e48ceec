"""A trial that only waits, so that what is timed is the driver."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from freqdiff.training.records import Report, Run


@dataclass
class Waiting:
    seconds: float
    samples_png: bytes

    def trial(self, run: Run) -> Iterator[Report]:
        start, losses = time.time(), []
        for step in range(1, 21):
            time.sleep(self.seconds / 20)
            losses.append((step, 1 / step))
            if self.seconds:
                yield Report(replace(run, step=step, curves={"loss": list(losses)}))
        fid = 20 + random.Random(run.seed).random()
        curves = {"loss": losses, "fid": [(20, fid)], "start": [(20, start)], "end": [(20, time.time())]}
        yield Report(replace(run, state="complete", step=20, curves=curves), self.samples_png)
