"""Times `explain` on 100 MB logs of several shapes: python -m tests.diagnosis.bench_explain"""

import os
import subprocess
import sys
import tempfile
import time

from tests.diagnosis.logs import ANSWER, API, LOADING, NO_KERNEL, SERVING, crash

SIZE = 100_000_000
STATISTICS = (
    f"{API}INFO 03-01 11:00:00 [loggers.py:259] Engine 000: Avg generation throughput: 21.5 tokens/s, Running: 1\n"
)
SHAPES = {
    "a server's ordinary traffic": ANSWER * 9 + STATISTICS,
    "a restart loop, nearly all tracebacks": LOADING + crash(NO_KERNEL),
    "one line": "no line break here ",
}

if __name__ == "__main__":
    for shape, piece in SHAPES.items():
        with tempfile.NamedTemporaryFile("w") as log:
            log.write(SERVING)
            log.writelines(piece for _ in range(SIZE // len(piece)))
            log.write(crash(NO_KERNEL))
            log.flush()
            began = time.monotonic()
            child = subprocess.Popen(
                [sys.executable, "-m", "orchestrator", "explain", "--json", log.name], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 1, "the crash at the end was missed"
        busy = usage.ru_utime + usage.ru_stime
        print(f"{shape}: {time.monotonic() - began:.1f} s, {busy:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB")
