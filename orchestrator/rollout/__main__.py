"""The processes that nobody waits for: `run NUMBER LOCK_DESCRIPTOR`, a detached rollout, and `repair`, one look."""

import os
import sys

from orchestrator.startup import hurry

hurry()
if sys.argv[1] == "run":
    # It was meant for this process, and not for an engine that it starts.
    os.environ.pop("MALLOC_ARENA_MAX", None)
    from orchestrator.rollout import worker

    worker.main(int(sys.argv[2]), int(sys.argv[3]))
else:
    from orchestrator.recovery import repair

    repair.main()
# Threads that are still waiting on a lost node or a hung server must not keep the process alive.
os._exit(0)
