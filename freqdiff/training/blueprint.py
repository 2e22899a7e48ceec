"""What a network is built from besides the settings. It travels to workers, which may have no files."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from freqdiff.settings.sections import Settings
from freqdiff.training.labels import Classes
from freqdiff.user_code import UserFunction

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Blueprint:
    classes: Classes | None = None
    code: UserFunction | None = None  # the function that `own.network` names
    weights: Weights | None = field(default=None, repr=False)  # those to start from, if not random ones
    steps_trained: int = 0  # the steps behind those weights, if they are a saved model's

    @classmethod
    def of(cls, settings: Settings, classes: Classes | None) -> Self:
        return cls(classes, UserFunction.read(named) if (named := settings.own.network) else None)

    @classmethod
    def stand_in(cls, settings: Settings) -> Self:
        """Return a blueprint for images not yet downloaded. Any conditional network can take one class."""
        return cls.of(settings, Classes(("",), (1,)) if settings.data.labels else None)

    @property
    def class_count(self) -> int:
        return len(self.classes.names) if self.classes else 0


PLAIN = Blueprint()
