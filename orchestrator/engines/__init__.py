"""What each engine needs on its command line and in its environment. No I/O."""

from orchestrator.engines import llamacpp, sglang, vllm
from orchestrator.engines.base import Engine

ENGINES: dict[str, Engine] = {"vllm": vllm.ENGINE, "sglang": sglang.ENGINE, "llamacpp": llamacpp.ENGINE}
