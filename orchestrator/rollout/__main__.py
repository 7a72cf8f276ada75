"""The processes that nobody waits for: a detached rollout, and one unattended look. Installed units call the second."""

import os
import sys

from orchestrator.startup import hurry


def main() -> None:
    hurry()
    match sys.argv[1:]:
        case ["run", number, lock_descriptor] if number.isdecimal() and lock_descriptor.isdecimal():
            # It was meant for this process, and not for an engine that it starts.
            os.environ.pop("MALLOC_ARENA_MAX", None)
            from orchestrator.rollout import worker

            worker.main(int(number), int(lock_descriptor))
        case ["repair"]:
            from orchestrator.recovery import repair

            repair.main()
        case _:
            print("usage: python -m orchestrator.rollout repair | run NUMBER LOCK_DESCRIPTOR", file=sys.stderr)
            sys.exit(2)
    # Threads that are still waiting on a lost node or a hung server must not keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    main()
