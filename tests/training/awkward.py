"""A user's network with embeddings, buffers, random draws, and scalar, frozen, unused and tied parameters."""

import random

import numpy as np
import torch
from torch import nn

torch.rand(1)  # The file runs only before the first network is built.


class Awkward(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.last = nn.Conv2d(shape[0], 8, 1, bias=False), nn.Conv2d(8, shape[0], 1)
        self.frozen = nn.Conv2d(8, 8, 1).requires_grad_(False)
        self.middle, self.tied, self.unused = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.tied.weight = self.middle.weight
        self.norm, self.label = nn.BatchNorm2d(8), nn.Embedding(classes + 1, 8)
        self.position = nn.Parameter(torch.randn(1, 8, *shape[1:]))
        self.gain = nn.Parameter(torch.tensor(random.random() + np.random.random()))

    def forward(self, x, t, labels=None):
        h = self.norm(self.first(x)) + self.position + t.view(-1, 1, 1, 1) / 1000
        h = h if labels is None else h + self.label(labels)[:, :, None, None]
        h = nn.functional.dropout(self.middle(self.frozen(h)).tanh(), 0.2, self.training)
        return self.gain * self.last(self.tied(h))
