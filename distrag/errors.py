"""What the user is told about work that was not fused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distrag.warning import warn


class Fallback(NamedTuple):
    """One operation that runs in eager Awkward, and why."""

    operation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operation}: {self.reason}"


class FallbackWarning(UserWarning):
    """Some work was not fused. It ran in eager Awkward, so the answer is right but slower."""


class FallbackError(RuntimeError):
    """Some work cannot be fused, and the setting `fallback` is "raise"."""


def report_fallbacks(fallbacks: Sequence[Fallback], policy: str) -> None:
    if not fallbacks or policy == "ignore":
        return
    reasons = "".join(f"\n  {fallback}" for fallback in dict.fromkeys(fallbacks))
    if policy == "raise":
        raise FallbackError(f'these operations cannot be fused, and fallback="raise":{reasons}')
    warn(f"these operations are not fused and run in eager Awkward:{reasons}", FallbackWarning)
