"""freqdiff beside stock parts on one GPU, under `standard`. It imports neither Ray nor MLflow.

    python -m benchmarks.gpu --dataset NAME|PATH [--data-dir DIR] [--set KEY=VALUE]

It checks the GPU path against float32 on the CPU and compiled code against eager code. Then it times one
evaluation, and then training.
"""

import argparse
import copy
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.rivals import ALPHA, stock_recipe
from benchmarks.stock.judge import Judge
from benchmarks.stock.trial import PowerLawNoise, new_unet, sample
from benchmarks.throughput import our_trainer, race_training, seconds_of
from freqdiff.data.bands import to_pixels, to_signal
from freqdiff.data.dataset import prepare
from freqdiff.data.sources.resolve import find_source
from freqdiff.metrics.extractors import FeatureNetwork
from freqdiff.metrics.scorer import Scorer
from freqdiff.metrics.weights import find_weights
from freqdiff.settings.presets import from_preset, override, parse_assignments
from freqdiff.training.card import card_problem, compile_problem
from freqdiff.training.precision import mixed_precision


def check_against_the_cpu(trainer, images, largest_error):
    """The loss, its gradient and a few samples, from the same weights and draws."""
    model, results = trainer.ema, []
    clean, t = to_signal(torch.tensor(images[:8])), torch.linspace(0, 999, 8).long()
    white = torch.randn_like(clean)
    for device in torch.device("cpu"), trainer.device:
        network = copy.deepcopy(model.network).to(device).requires_grad_()

        def predict(x, t, network=network):
            with mixed_precision(x.device):
                return network(x, t)

        diffusion = model.process.on(device)
        loss = diffusion.loss(predict, clean.to(device), white.to(device), t.to(device))
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))])
        drawn = diffusion.reverse(predict, white.to(device), model.process.timesteps(10), "dpm_solver")
        results.append({"loss": loss.detach().cpu(), "gradient": gradient.cpu(), "samples": drawn.cpu()})
    for name, exact in results[0].items():
        error = float((results[1][name] - exact).norm() / exact.norm())
        print(f"{name}: {error:.2%} from float32 on the CPU")
        if not error < largest_error:
            sys.exit("That is too far for the timings to count. --largest-error overrides this.")


def check_compilation(settings, images, device):
    def new_trainer(compiled):
        return our_trainer(override(settings, {"run.compile": compiled}), images, device)

    seconds, problem = seconds_of(lambda: compile_problem(new_trainer), device)
    if problem:
        sys.exit(f"A search would not compile here: {problem}. --set run.compile=false times it so.")
    print(
        f"Compiled training and sampling agree with eager ones. Compiling and checking took {seconds:.0f} s."
    )


def race_evaluation(trainer, settings, dataset, data_dir):
    """Both sides sample the same weights, and have the real images' features at hand."""
    scoring, device, shape = settings.eval, trainer.device, dataset.train.shape[1:]
    real = np.asarray(dataset.validation[: scoring.references])
    network = FeatureNetwork.read("inception", scoring.input_px, find_weights("inception", data_dir))
    scorer = Scorer.build(network, real, f"{dataset.fingerprint}/benchmark", use_gpu=device.type == "cuda")
    like_ours = {"prediction": "epsilon", "solver": "dpmsolver++"}
    recipe = stock_recipe(settings, shape[0], data_dir, shape[1:], device=device.type, **like_ours)
    judge, noise = Judge(recipe, torch.tensor(real)), PowerLawNoise(ALPHA, 1, shape[-1], device)
    unet = new_unet(recipe).eval()
    unet.load_state_dict(trainer.ema.network.unet.state_dict())
    model = replace(trainer.ema, compiled=settings.run.compile and device.type == "cuda")

    def ours(steps=scoring.steps):
        return scorer.score(to_pixels(torch.cat(list(model.batches(scoring.samples, 0, steps)))))

    def stock(**changes):
        return judge.score(sample(replace(recipe, **changes), unet, noise, shape))

    sides = {"freqdiff": ours, "stock": stock}
    print(f"\n| {scoring.samples:,} samples | Seconds | Over ours | FID | KID |\n|---|---|---|---|---|")
    ours(steps=2), stock(sampler_steps=2)  # This compiles, and loads each side's kernels and solvers.
    results = {name: seconds_of(evaluate, device) for name, evaluate in sides.items()}
    for name, (seconds, scores) in results.items():
        ratio = seconds / results["freqdiff"][0]
        print(
            f"| {name} | {seconds:.1f} | {ratio:.2f}× | {scores['fid']:.3g} | {scores['kid']:.3g} |",
            flush=True,
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--data-dir", type=Path, help="what `freqdiff fetch` filled, for a machine offline")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both sides")
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tests this script"
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 64], help="at which training is timed")
    parser.add_argument(
        "--modes", nargs="*", default=["reduce-overhead", "max-autotune"], help="of torch.compile"
    )
    parser.add_argument("--train-seconds", type=float, default=40, help="for the model that is evaluated")
    parser.add_argument(
        "--time-seconds", type=float, default=5, help="for which each side's training is timed"
    )
    parser.add_argument(
        "--limit-seconds", type=float, default=580, help="for the training race, compilation included"
    )
    parser.add_argument("--mps", action="store_true", help="also time our trials under NVIDIA's MPS")
    parser.add_argument("--largest-error", type=float, default=0.1, help="relative; bf16 keeps 8 bits")
    given = parser.parse_args(arguments)
    if given.device == "cuda" and ((problem := card_problem()) or not torch.cuda.is_available()):
        parser.error(problem or "there is no GPU here.")
    device, changes = torch.device(given.device), parse_assignments(given.set)
    print(
        f"torch {torch.__version__} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}"
    )
    settings = from_preset("standard", changes)
    dataset = prepare(find_source(given.dataset, settings.data, given.data_dir))
    eager = from_preset("standard", changes | {"run.compile": False, "train.warmup": 0.005})
    trainer = our_trainer(eager, np.asarray(dataset.train), device)
    until = time.monotonic() + given.train_seconds
    while time.monotonic() < until and trainer.steps_done < eager.train.steps:
        trainer.step()
    check_against_the_cpu(trainer, dataset.train, given.largest_error)
    if device.type == "cuda" and settings.run.compile:
        check_compilation(settings, np.asarray(dataset.train), device)
    race_evaluation(trainer, settings, dataset, given.data_dir)
    torch.cuda.empty_cache()
    race_training(settings, given, time.monotonic() + given.limit_seconds)


if __name__ == "__main__":
    main()
