"""How many guided digits are of the class asked for, by a classifier that shares no image with the model.

    python -m benchmarks.guidance [--steps 1500] [--each 50] [--scales 1 2 3 5] [--set KEY=VALUE ...]

The model trains on mnist-5k's training split. The classifier trains on the validation split, and its own
accuracy is measured on the test split.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import freqdiff
from benchmarks.common import quick_request
from freqdiff.data.bands import to_signal
from freqdiff.data.dataset import prepare
from freqdiff.settings.presets import parse_assignments

DATASET = "mnist-5k"
CLASSIFIER_STEPS, CLASSIFIER_BATCH, MOST_SHIFT = 800, 64, 2


def trained_classifier(images, labels):
    """A small convolutional network, trained on shifted digits. It returns the classes of uint8 images."""
    torch.manual_seed(0)
    layers = [
        layer
        for before, after in ((1, 16), (16, 32), (32, 64))
        for layer in (nn.Conv2d(before, after, 5, 2, 2), nn.BatchNorm2d(after), nn.ReLU())
    ]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10))
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=CLASSIFIER_STEPS)
    for _ in range(CLASSIFIER_STEPS):
        chosen = torch.randint(len(images), (CLASSIFIER_BATCH,))
        shift = torch.randint(-MOST_SHIFT, MOST_SHIFT + 1, (2,)).tolist()
        optimizer.zero_grad()
        cross_entropy(network(to_signal(images[chosen]).roll(shift, (2, 3))), labels[chosen]).backward()
        optimizer.step()
        schedule.step()
    network.eval().requires_grad_(False)
    return lambda pixels: network(to_signal(pixels)).argmax(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--each", type=int, default=50, help="samples of each digit at each scale")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 2, 3, 5])
    parser.add_argument("--operator", default="white")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    settings = {"data.labels": True, "train.steps": given.steps} | parse_assignments(given.set)

    data = prepare(quick_request(DATASET, settings).source)
    known, unseen = (
        (torch.tensor(getattr(data, split)), torch.tensor(data.labels[split]))
        for split in ("validation", "test")
    )
    classify = trained_classifier(*known)
    accuracy = (classify(unseen[0]) == unseen[1]).float().mean()
    print(f"The classifier, trained on {len(known[0])} real digits, is right on {accuracy:.1%} of others.")

    with TemporaryDirectory() as scratch:
        model, home = Path(scratch, "model"), Path(scratch, "home")
        freqdiff.train(
            DATASET, given.operator, model, preset="quick", settings=settings, home=home, local=True
        )
        for scale in given.scales:
            shares, sampling = [], {"eval.guidance": scale, "run.cores": settings.get("run.cores")}
            for label, name in enumerate(data.classes):
                digits = freqdiff.sample(model, given.each, label=name, seed=label, settings=sampling)
                shares.append(float((classify(digits) == label).float().mean()))
            print(
                f"guidance {scale:g}: {sum(shares) / len(shares):.1%} of {given.each * len(shares)} digits "
                f"are of the class asked for, and {min(shares):.0%} in the worst class"
            )


if __name__ == "__main__":
    main()
