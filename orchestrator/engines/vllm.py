"""vLLM, on one node, on Ray, or in its own multi-node mode."""

from orchestrator.engines.base import Engine, Seat, argparse_words

# Every other boolean flag has a --no- form, and several default to on.
_ONLY_SWITCH_ON = ("disable-", "no-", "-", "aggregate-engine-logging", "grpc", "enable-prompt-tokens-details")


def command(seat: Seat) -> list[str]:
    # A field of a JSON flag, as in `default-chat-template-kwargs.thinking`, needs its value spelled out.
    args = {k: str(v).lower() if isinstance(v, bool) and "." in k else v for k, v in seat.args.items()}
    words = ["vllm", "serve", seat.model, *argparse_words(args, lambda key: not key.startswith(_ONLY_SWITCH_ON))]
    if seat.on_ray:
        words += ["--distributed-executor-backend", "ray"]
    elif seat.count > 1:
        words += ["--distributed-executor-backend", "mp", "--nnodes", str(seat.count), "--node-rank", str(seat.index)]
        words += ["--master-addr", seat.head_address, "--master-port", str(seat.rendezvous_port)]
    return [*words, "--headless"] if seat.index else [*words, "--host", seat.host, "--port", str(seat.port)]


def environment(seat: Seat) -> dict[str, str]:
    return {
        "VLLM_HOST_IP": seat.address,
        "VLLM_NO_USAGE_STATS": "1",
        # Its own limit, 600 s, is shorter than an ordinary load. The recipe's `ready.timeout` is the one that counts.
        "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
    }


ENGINE = Engine(command, environment, "served-model-name", "gpu-memory-utilization", key_variable="VLLM_API_KEY")
