"""Work that outlives the command that asked for it: starting it, following it and cancelling it."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.records.events import Emit, Event
from orchestrator.records.lock import CANCEL, Holder, Lock
from orchestrator.waiting import poll


def detach(words: Sequence[str], folder: Path, lock: Lock, holder: Holder, given: bytes = b"") -> None:
    """Hands the lock to `python -m WORDS LOCK_DESCRIPTOR`, which gets `given` on its standard input."""
    # It inherits the mask, so a signal that comes before it has handlers waits for them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, CANCEL))
    try:
        with (folder / "runner.log").open("wb") as errors:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", *words, str(lock.descriptor)],
                stdin=subprocess.PIPE,
                stdout=errors,
                stderr=errors,
                cwd=folder,
                # glibc would give each of its many threads a heap of its own.
                env={**os.environ, "MALLOC_ARENA_MAX": "1"},
                pass_fds=[lock.descriptor],
                start_new_session=True,
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    lock.sign(holder.model_copy(update={"pid": process.pid}))
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(given)


def follow_events(file: Path, is_running: Callable[[], bool], emit: Emit) -> None:
    """Replays the events so far, and passes on new ones until the work ends."""
    position = 0

    def ended() -> bool:
        nonlocal position
        running = is_running()
        with suppress(FileNotFoundError), file.open("rb") as events:
            events.seek(position)
            for line in events:
                if line.endswith(b"\n"):
                    position += len(line)
                    with suppress(ValueError):
                        emit(Event.model_validate_json(line))
        return not running

    poll(ended, deadline=float("inf"), every=0.05)


def tell_to_cancel(holder: Holder | None) -> int | None:
    """Gives the number of the work that was told."""
    if holder and holder.number:
        with suppress(ProcessLookupError):
            os.kill(holder.pid, CANCEL)
    return holder.number if holder else None
