"""``QuantScheme``: how values become 8-bit codes, down to each rounding."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxsurgery.ops.preconditions import OperandError, check_choice

_CODES = {
    "fp8_e4m3": (torch.float8_e4m3fn, -448.0, 448.0),
    "int8": (torch.int8, -128.0, 127.0),
    "int8_symmetric": (torch.int8, -127.0, 127.0),
}
_SCALINGS = ("static", "tensor", "token", "group128")
PLAIN_SCHEMES = tuple(f"{codes},{scaling}" for codes in _CODES for scaling in _SCALINGS)
_NUMBERS = ("amax_floor", "divisor", "scale_floor")
_VALUES = (*_NUMBERS, "zero_point")
_FLAGS = ("narrow_scale", "narrow_quotient", "reciprocal")


@dataclass(frozen=True)
class QuantScheme:
    """A quantisation. ``str(scheme)`` is the form that operators take and files store::

        scale = max(max(amax, amax_floor) / divisor, scale_floor)    # unless it is static
        codes = cast(clamp(x / scale))

    ``scaling`` says what one scale covers; a ``"static"`` one is given to the operator.
    ``divisor`` defaults to the largest code. Arithmetic is in float32, except that ``narrow_scale``
    computes the first line in the dtype of ``x``, and ``narrow_quotient`` the second.
    ``reciprocal`` multiplies by ``1 / scale`` in place of dividing. ``zero_point``, for static
    int8, is added to the rounded quotient before the clamp.
    """

    codes: Literal["fp8_e4m3", "int8", "int8_symmetric"] = "fp8_e4m3"
    scaling: Literal["static", "tensor", "token", "group128"] = "token"
    _: dataclasses.KW_ONLY
    amax_floor: float = 0.0
    divisor: float | None = None
    scale_floor: float = 0.0
    narrow_scale: bool = False
    narrow_quotient: bool = False
    reciprocal: bool = False
    zero_point: int = 0

    def __post_init__(self) -> None:
        reason = check_choice("codes", self.codes, list(_CODES)) or check_choice(
            "scaling", self.scaling, _SCALINGS
        )
        if reason:
            raise OperandError(f"Not a quantisation scheme: {reason}.")
        for name in _NUMBERS:
            number = getattr(self, name)
            if name == "divisor" and number is None:
                continue
            if not (isinstance(number, int | float) and 0 <= number < math.inf):
                raise OperandError(f"{name} is {number!r}; give a finite number, not negative.")
        if self.divisor == 0:
            raise OperandError("divisor is 0; give the code that the largest value maps to.")
        if self.divisor == self.highest:
            object.__setattr__(self, "divisor", None)  # one meaning, one text
        if self.scaling == "static" and (
            self.narrow_scale or any(getattr(self, name) for name in _NUMBERS)
        ):
            raise OperandError(
                "A static scale is given, not computed: leave out amax_floor, divisor, "
                "scale_floor and narrow_scale."
            )
        if self.zero_point != 0 and not (
            self.scaling == "static"
            and self.dtype == torch.int8
            and self.zero_point in range(int(self.lowest), int(self.highest) + 1)
        ):
            raise OperandError(
                f"zero_point is {self.zero_point!r}; give one of the codes of a static int8 scheme."
            )
        object.__setattr__(self, "zero_point", int(self.zero_point))

    @property
    def dtype(self) -> torch.dtype:
        return _CODES[self.codes][0]

    @property
    def lowest(self) -> float:
        return _CODES[self.codes][1]

    @property
    def highest(self) -> float:
        return _CODES[self.codes][2]

    @property
    def group_size(self) -> int | None:
        return 128 if self.scaling == "group128" else None

    def __str__(self) -> str:
        numbers = [f"{n}={float(getattr(self, n))!r}" for n in _NUMBERS if getattr(self, n)]
        flags = [name for name in _FLAGS if getattr(self, name)]
        offset = [f"zero_point={self.zero_point}"] if self.zero_point else []
        return ",".join([self.codes, self.scaling, *numbers, *flags, *offset])

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def parse(text: str) -> QuantScheme:
        """The scheme for a text such as ``"fp8_e4m3,token,amax_floor=1e-08,narrow_scale"``."""
        parts: list[Any] = [part.strip() for part in text.split(",")]
        if len(parts) < 2:
            raise OperandError(f"{text!r} is not a quantisation scheme such as 'fp8_e4m3,token'.")
        options: dict[str, Any] = {}
        for part in parts[2:]:
            name, equals, number = part.partition("=")
            if name in options or name not in (_VALUES if equals else _FLAGS):
                allowed = ", ".join([*(f"{n}=<number>" for n in _VALUES), *_FLAGS])
                raise OperandError(f"Cannot read {part!r} in {text!r}; give once any of {allowed}.")
            try:
                options[name] = float(number) if equals else True
            except ValueError:
                raise OperandError(f"{name} in {text!r} is not a number.") from None
        return QuantScheme(parts[0], parts[1], **options)
