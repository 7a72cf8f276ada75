"""A measurement of a server's speed. A deployment's is stored as `bench.json`, in a record of its own."""

from collections.abc import Sequence
from datetime import datetime
from statistics import median
from typing import Literal, Self

from orchestrator.findings import Finding
from orchestrator.model import Value


class Spread(Value):
    """Over the runs."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(median=round(median(values), 4), low=round(min(values), 4), high=round(max(values), 4))


class Row(Value):
    depth: int
    concurrency: int
    prefill_tokens_per_second: Spread
    """Of all the requests together."""
    decode_tokens_per_second: Spread
    """Of each request."""
    total_decode_tokens_per_second: Spread
    first_token_seconds: Spread


class Bench(Value):
    format: Literal[1] = 1
    number: int | None = None
    """Its record."""
    deployment: str | None = None
    rollout: int | None = None
    """The one that launched the ranks."""
    url: str
    model: str
    engine: str
    started: datetime
    seconds: float
    prompt_tokens: int
    reply_tokens: int
    runs: int
    rows: tuple[Row, ...]
    findings: tuple[Finding, ...] = ()

    def row(self, depth: int, concurrency: int) -> Row | None:
        return next((row for row in self.rows if (row.depth, row.concurrency) == (depth, concurrency)), None)
