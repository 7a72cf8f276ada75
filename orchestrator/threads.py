"""Work that is done at once."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


def together(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """Run the jobs at once, in threads that cannot keep the process alive, and raise the first one's exception."""
    outcomes: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def run(index: int, job: Callable[[], Result]) -> None:
        try:
            outcomes[index] = job()
        except BaseException as error:  # noqa: BLE001 - raised again in the caller's thread.
            errors[index] = error

    threads = [threading.Thread(target=run, args=pair, daemon=True) for pair in enumerate(jobs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [outcomes[index] for index in range(len(threads))]
