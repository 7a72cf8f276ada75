"""Gates: waits for a condition, with a deadline."""

import threading
from collections.abc import Callable
from typing import TypeVar

from tenacity import Retrying, stop_after_delay, stop_when_event_set, wait_exponential

Seen = TypeVar("Seen")


def poll(
    look: Callable[[], Seen],
    until: Callable[[Seen], object] = bool,
    *,
    deadline: float,
    every: float = 0.1,
    abandon: threading.Event | None = None,
) -> Seen:
    """The last thing seen, whether or not it satisfied `until`. Looks come quickly at first, then `every` seconds."""
    abandon = abandon or threading.Event()

    def pause(seconds: float) -> None:
        abandon.wait(seconds)

    looks = Retrying(
        retry=lambda attempt: bool(
            attempt.outcome and not attempt.outcome.failed and not until(attempt.outcome.result())
        ),
        stop=stop_after_delay(deadline) | stop_when_event_set(abandon),
        wait=wait_exponential(multiplier=0.02, max=every),
        sleep=pause,
        retry_error_callback=lambda attempt: attempt.outcome and attempt.outcome.result(),
    )
    return looks(look)
