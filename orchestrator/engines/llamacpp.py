"""llama.cpp's server, on one node."""

from orchestrator.engines.base import Engine, Seat, as_text, dashed

# The flags that have a --no- form. Any other that is false is simply left out.
_NEGATABLE = frozenset(
    {"cache-idle-slots", "cache-prompt", "cont-batching", "context-shift", "direct-io", "escape", "jinja"}
    | {"kv-offload", "kv-unified", "log-prefix", "log-timestamps", "mmap", "mmproj", "mmproj-auto", "mmproj-offload"}
    | {"op-offload", "perf", "prefill-assistant", "repack", "slots", "ui", "warmup", "webui"}
)
_TAKE_ON_OR_OFF = frozenset({"flash-attn", "-fa", "reasoning", "-rea", "fit"})


def command(seat: Seat) -> list[str]:
    words = ["llama-server", "--model", seat.model]
    for key, value in seat.args.items():
        if not isinstance(value, bool):
            for item in value if isinstance(value, list) else [value]:
                words += [dashed(key), as_text(item)]
        elif key in _TAKE_ON_OR_OFF:
            words += [dashed(key), "on" if value else "off"]
        elif value or key in _NEGATABLE:
            words.append(dashed(key) if value else f"--no-{key}")
    return [*words, "--host", seat.host, "--port", str(seat.port)]


ENGINE = Engine(
    command,
    environment=lambda seat: {},
    name_flag="alias",
    # Without metrics a hang cannot be told from a long prefill.
    defaults={"metrics": True},
    key_variable="LLAMA_API_KEY",
)
