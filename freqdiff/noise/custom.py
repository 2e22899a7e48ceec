"""Users' own weighting functions: `my.py:fn`, where `fn(fy, fx, **parameters)` returns amplitudes."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from freqdiff.errors import InputError
from freqdiff.noise.grid import Table
from freqdiff.noise.operator import Operator, Size
from freqdiff.user_code import UserFunction


@dataclass(frozen=True)
class CustomOperator(Operator):
    """An operator from a user's function. Once fixed at a size, it keeps only a table and runs no code."""

    family = "own"
    function: str  # as in `my.py:fn`
    arguments: tuple[tuple[str, float], ...] = ()
    source: "CustomFamily | None" = field(default=None, repr=False)

    def shape(self, height: int, width: int) -> Tensor:
        return (self.table or self._evaluated(height, width)).values

    def fixed_at(self, size: Size, power: Tensor | None = None) -> Self:
        return self if self.table else replace(self, table=self._evaluated(*self.size or size), source=None)

    @property
    def name(self) -> str:
        return self.function

    @property
    def parameters(self) -> dict[str, float]:
        return dict(self.arguments) | super().parameters

    def _evaluated(self, height: int, width: int) -> Table:
        assert self.source
        return Table.of(
            self.source.evaluate(height, width, dict(self.arguments)), f"the amplitudes of {self}"
        )


def custom_operator(function: str, parameters: Mapping[str, Any], **rest: Any) -> CustomOperator:
    """Build an operator. `gain`, `dc_gain` and `floor` act as in any family; the function gets the rest."""
    common = {name: value for name, value in parameters.items() if name in CustomOperator.parameter_names()}
    arguments = tuple((name, float(parameters[name])) for name in sorted(parameters.keys() - common.keys()))
    return CustomOperator(function, arguments, **common, **rest)


@dataclass(frozen=True)
class CustomFamily:
    """A weighting family that a user's function defines."""

    code: UserFunction

    @property
    def name(self) -> str:
        return str(self.code)

    def check_names(self, names: Collection[str]) -> None:
        own = dict.fromkeys(set(names) - set(CustomOperator.parameter_names()))
        signature = inspect.signature(self.code.function)
        if taken := [
            name
            for name in signature.parameters
            if name in [*CustomOperator.parameter_names(), "size", "carry"]
        ]:
            raise InputError(f"{self.name} takes {taken[0]}, which every operator has already: rename it.")
        try:
            signature.bind("fy", "fx", **own)
        except TypeError as error:
            raise InputError(
                f"{self.name}{signature} cannot take (fy, fx, {', '.join(own)}): {error}."
            ) from None

    def operator(self, parameters: Mapping[str, Any], **rest: Any) -> CustomOperator:
        self.check_names(parameters)
        return custom_operator(self.name, parameters, source=self, **rest)

    def evaluate(self, height: int, width: int, arguments: Mapping[str, float]) -> np.ndarray:
        """Return the function's amplitudes in fft2 order.

        An even side's Nyquist bin stands for both +0.5 and −0.5. An oriented function differs between them,
        so the function is evaluated at both, and the two variances are averaged.
        """
        sides = [np.arange(-(side // 2), side // 2 + 1) / side for side in (height, width)]
        fy, fx = np.meshgrid(*sides, indexing="ij")
        values = np.fft.ifftshift(self._call(fy, fx, arguments))
        what = f"the amplitudes of {self.name}({', '.join(f'{k}={v:g}' for k, v in arguments.items())})"
        variances = Table.of(values, what, (np.fft.ifftshift(fy), np.fft.ifftshift(fx))).values.numpy() ** 2
        for axis, side in enumerate((height, width)):
            if side % 2 == 0:
                variances = np.moveaxis(variances, axis, 0)
                variances[side // 2] = variances[side // 2 : side // 2 + 2].mean(0)
                variances = np.moveaxis(np.delete(variances, side // 2 + 1, 0), 0, axis)
        return np.sqrt(variances)

    def _call(self, fy: np.ndarray, fx: np.ndarray, arguments: Mapping[str, float]) -> np.ndarray:
        """Call the user's function with tensors and, if that fails, with NumPy arrays."""
        # Whole numbers are passed as ints, because the function may use them as counts.
        arguments = {name: int(v) if v.is_integer() else v for name, v in arguments.items()}
        function, errors = self.code.function, []
        for convert in torch.tensor, np.array:
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    values = np.asarray(function(convert(fy), convert(fx), **arguments))
                break
            except (Exception, SystemExit) as error:
                errors.append(error)
        else:
            # Report the attempt that got further, since it used the array type that the function expects.
            raise self.code.failure(furthest := max(errors, key=self.code.line_of)) from furthest
        if values.shape not in (fy.shape, ()):
            raise InputError(f"{self.name} should return an array shaped like fy and fx, not {values.shape}.")
        return np.broadcast_to(values, fy.shape)
