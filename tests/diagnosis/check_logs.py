"""Runs `explain` over a folder of labelled logs: python -m tests.diagnosis.check_logs FOLDER

The folder's index.tsv has the columns `file` and `verdict`, which starts with FAIL where the log shows a failure. This
checks that exactly those get an error, and prints each headline beside its label for a reader to compare.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path


def main(folder):
    with (folder / "index.tsv").open(newline="") as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    right = 0
    for row in rows:
        command = [sys.executable, "-m", "orchestrator", "explain", "--json", folder / row["file"]]
        done = subprocess.run(command, capture_output=True, timeout=120)
        errors = [finding for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]
        vague = bool(errors) and errors[0]["code"] in ("engine_died", "peer_lost")
        agrees = done.returncode == row["verdict"].startswith("FAIL") and not vague
        right += agrees
        print(f"{'ok' if agrees else 'WRONG'} {row['file']}\n  label: {row['verdict']}")
        for finding in errors[:1]:
            print(f"  found: {finding['code']}: {finding['message']}")
    print(f"{right} of {len(rows)} agree")
    return 0 if rows and right == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
