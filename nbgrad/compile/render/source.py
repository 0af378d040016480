"""What every renderer returns, and every device builds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    text: str
    functions: tuple[str, ...]  # one for each phase
    scratch_bytes: int  # that each thread must bring
