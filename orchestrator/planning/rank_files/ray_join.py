"""Waits until every Ray node has joined at its interconnect address. Runs in the head rank, with the image's Ray."""

import json
import sys
import time


def main(address: str, wanted: "dict[str, int]", patience: float) -> None:
    import ray

    ray.init(address=address, logging_level="ERROR", log_to_driver=False)
    deadline, shown = time.monotonic() + patience, None
    while True:
        alive = {node["NodeManagerAddress"]: node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]}
        missing = [node for node, gpus in wanted.items() if alive.get(node, -1) < gpus]
        count = f"({len(wanted) - len(missing)}/{len(wanted)})"
        if not missing:
            print("orchestrate: Ray joined", count, flush=True)
            return
        if time.monotonic() > deadline:
            sys.exit(f"orchestrate: Ray nodes did not join: missing {', '.join(missing)}; GPUs by address: {alive}")
        if count != shown:
            print("orchestrate: waiting for Ray nodes", count, flush=True)
            shown = count
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), float(sys.argv[3]))
