"""The geometry of a small line chart, for the page to draw as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from orchestrator.records.bench import Spread


class Point(NamedTuple):
    label: str
    value: str
    x: float
    y: float
    low: float
    high: float


def amount(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


@dataclass(frozen=True)
class Plot:
    """Its points are evenly spaced, and its scale starts at zero, so that noise looks as small as it is."""

    width: ClassVar = 300
    height: ClassVar = 160
    top: ClassVar = 22
    base: ClassVar = 138
    title: str
    values: Sequence[tuple[int, Spread]]

    @property
    def points(self) -> list[Point]:
        scale = (self.base - self.top) / (max(spread.high for _, spread in self.values) or 1)
        step = self.width / len(self.values)
        return [
            Point(
                str(label),
                amount(spread.median),
                round((index + 0.5) * step, 1),
                *(round(self.base - value * scale, 1) for value in (spread.median, spread.low, spread.high)),
            )
            for index, (label, spread) in enumerate(self.values)
        ]
