"""Training images a second on one card. All sides compile at once, and then each has the card alone."""

import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context

import numpy as np
import torch

from benchmarks.rivals import ALPHA, OURS, stock_recipe
from benchmarks.stock.trial import PowerLawNoise, Training
from freqdiff import PowerLaw
from freqdiff.data.spectrum import Spectrum
from freqdiff.system import environment, keep_freed_memory
from freqdiff.training.graph import WARM_UP_STEPS
from freqdiff.training.model import new_process
from freqdiff.training.trainer import Trainer

MPS_CONTROL = "nvidia-cuda-mps-control"
WARM_STEPS = WARM_UP_STEPS + 2  # The graph is captured before the timing starts.
STEPS_BETWEEN_SYNCS, BATCHES_AN_EPOCH = 10, 100


def our_trainer(settings, images, device):
    process = new_process(settings, PowerLaw(ALPHA), Spectrum.measure(images[:2000]))
    return Trainer(images, process, settings, 0, device)


def seconds_of(work, device):
    start, result = time.perf_counter(), work()
    getattr(torch, device.type).synchronize()
    return time.perf_counter() - start, result


def contend(settings, recipe, size, device, pipe):
    """Say when ready. Then, when told for how long, train and answer with images a second."""
    torch.set_num_threads(1)
    keep_freed_memory()
    shape = BATCHES_AN_EPOCH * settings.train.batch, 3, size, size
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    if recipe:
        torch.backends.cudnn.benchmark = True
        step = Training(recipe, torch.from_numpy(images), PowerLawNoise(ALPHA, 1, size, device)).step
    else:
        step = our_trainer(settings, images, device).step

    def train(count):
        return seconds_of(lambda: [step() for _ in range(count)], device)[0]

    pipe.send((train(WARM_STEPS), time.time()))
    wanted, seconds, steps = pipe.recv(), 0.0, 0
    while seconds < wanted:
        seconds, steps = seconds + train(STEPS_BETWEEN_SYNCS), steps + STEPS_BETWEEN_SYNCS
    pipe.send(steps * settings.train.batch / seconds)


class Side:
    """The processes that share the card: as many as `standard` runs for us, and one for a rival."""

    def __init__(self, settings, recipe, size, device):
        self.started, self.pipes, self.processes, context = time.time(), [], [], get_context("spawn")
        for _ in range(1 if recipe else settings.run.trials_per_gpu):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(
                context.Process(target=contend, args=(settings, recipe, size, device, theirs))
            )
            self.processes[-1].start()
            theirs.close()

    def wait(self, deadline):
        """Seconds to start and to compile, or None if it failed or was late."""
        try:
            if all(pipe.poll(max(0, deadline - time.monotonic())) for pipe in self.pipes):
                compiling, ready = map(max, zip(*(pipe.recv() for pipe in self.pipes), strict=True))
                return ready - self.started - compiling, compiling
        except EOFError:
            pass
        return self.stop()

    def rate(self, seconds):
        try:
            for pipe in self.pipes:
                pipe.send(seconds)
            return sum(pipe.recv() for pipe in self.pipes)
        except (EOFError, OSError):
            return float("nan")

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


def recipes_at(size, settings, given):
    """The rivals get our network for this size, so that every side does the same work."""
    recipes = {OURS: None}
    for mode in None, *given.modes:
        options = {"device": given.device, "compile_mode": mode}
        recipes[f"stock, {mode or 'eager'}"] = stock_recipe(
            settings, 3, given.data_dir, (size, size), **options
        )
    return recipes


@contextmanager
def mps_daemon():
    """Run a private daemon of NVIDIA's Multi-Process Service, and yield the variables of its clients."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        with environment(variables):
            subprocess.run([MPS_CONTROL, "-d"], check=True)
        try:
            yield variables
        finally:
            with environment(variables):
                subprocess.run([MPS_CONTROL], input=b"quit\n", timeout=60)


def race_training(settings, given, deadline):
    with ExitStack() as stack:
        sides, mps = {}, stack.enter_context(mps_daemon()) if given.mps else None
        for size in given.sizes:
            for name, recipe in recipes_at(size, settings, given).items():
                sides[size, name] = Side(settings, recipe, size, torch.device(given.device))
                stack.callback(sides[size, name].stop)
            if mps:
                with environment(mps):
                    side = sides[size, f"{OURS} under MPS"] = Side(
                        settings, None, size, torch.device(given.device)
                    )
                stack.callback(side.stop)
        ready = {
            key: side.wait(deadline - len(sides) * (given.time_seconds + 1)) for key, side in sides.items()
        }
        rates = {key: side.rate(given.time_seconds) for key, side in sides.items() if ready[key]}
    print(f"\nOur figure is the sum over {settings.run.trials_per_gpu} trials, each in its own process.")
    print("| Training | Images/s | Ours over it | Start-up, s | Compilation, s |\n|---|---|---|---|---|")
    for (size, name), seconds in ready.items():
        cells = "failed, or was not ready in time | | |"
        if seconds:
            rate, ours = rates[size, name], rates.get((size, OURS), float("nan"))
            cells = f"{rate:,.0f} | {ours / rate:.2f}× | {seconds[0]:.0f} | {seconds[1]:.0f}"
        print(f"| {name}, {size} px | {cells} |")
