"""SGLang, whole or as prefill and decode servers behind its router."""

import json
from collections.abc import Sequence

from orchestrator.engines.base import Engine, Seat, argparse_words
from orchestrator.text import authority

ROUTER_KEY_VARIABLE = "ORCHESTRATE_ROUTER_KEY"
_KEY_FILE = "api-key.yaml"
_ROUTER = "sglang_router.launch_router"
# The router takes its key only as a flag. Added from inside Python, the flag stays out of the process list.
_ROUTER_WITH_KEY = (
    f"import os, runpy, sys; sys.argv.append('--api-key=' + os.environ['{ROUTER_KEY_VARIABLE}']); "
    f"runpy.run_module('{_ROUTER}', run_name='__main__')"
)


def command(seat: Seat) -> list[str]:
    words = ["python3", "-m", "sglang.launch_server", "--model-path", seat.model, *argparse_words(seat.args)]
    if seat.count > 1:
        words += ["--nnodes", str(seat.count), "--node-rank", str(seat.index)]
        words += ["--dist-init-addr", authority(seat.head_address, seat.rendezvous_port)]
    if seat.role in ("prefill", "decode"):
        words += ["--disaggregation-mode", seat.role]
    if seat.role == "prefill":
        words += ["--disaggregation-bootstrap-port", str(seat.rendezvous_port)]
    if seat.has_key:
        words += ["--config", f"{seat.folder}/secrets/{_KEY_FILE}"]
    return [*words, "--host", seat.host, "--port", str(seat.port)]


def router_command(seat: Seat, servers: Sequence[Seat]) -> list[str]:
    words = ["python3", *(("-c", _ROUTER_WITH_KEY) if seat.has_key else ("-m", _ROUTER)), "--pd-disaggregation"]
    for server in servers:
        words += [f"--{server.role}", f"http://{authority(server.host, server.port)}"]
        words += [str(server.rendezvous_port)] if server.role == "prefill" else []
    own = {"prometheus-host": "127.0.0.1", "prometheus-port": str(seat.rendezvous_port)}
    args = own | {"worker-startup-check-interval": "1"} | seat.args
    return [*words, *argparse_words(args), "--host", seat.host, "--port", str(seat.port)]


ENGINE = Engine(
    command,
    environment=lambda seat: {"SGLANG_HOST_IP": seat.address},
    name_flag="served-model-name",
    memory_flag="mem-fraction-static",
    # Without metrics a hang cannot be told from a long prefill.
    defaults={"enable-metrics": True},
    key_files=lambda key: {_KEY_FILE: f"api-key: {json.dumps(key, ensure_ascii=False)}\n"},
)
