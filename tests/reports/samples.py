"""A report with every part filled in, for the renderers' tests."""

from datetime import UTC, datetime

from orchestrator.findings import Finding
from orchestrator.records.report import NodeReport, Phase, RankReport, Report, Restore, Stopped
from orchestrator.results import Exchange, ProbeResult, Readiness
from orchestrator.text import GIB

CURL = (
    "curl -sS http://192.0.2.10:30000/v1/chat/completions -H 'Content-Type: application/json' "
    """-d '{"model": "demo", "messages": [{"role": "user", "content": "What is 2 + 3? Answer with one digit."}]}'"""
)
# Enumerated fields, which no outside text can reach.
_CLOSED = {"verdict", "trigger", "severity", "kind", "outcome"}


def report(**changes):
    request = {"model": "demo", "messages": [{"role": "user", "content": "What is 2 + 3?"}]}
    asked = {"path": "/v1/chat/completions", "request": request, "status": 200, "seconds": 2.4}
    arms = (
        Exchange(arm="40 tokens", reasoning="The user wants", finish_reason="length", completion_tokens=40, **asked),
        Exchange(
            arm="512 tokens", reasoning="Easy.", content='{"n": 5}', finish_reason="stop", completion_tokens=90, **asked
        ),
        Exchange(arm="thinking off", error="timed out", tool_calls=({"name": "add"},), path="/v1/chat/completions"),
    )
    leak = Exchange(arm="default", content="Two and three.\n</think>\n\n5", finish_reason="stop", **asked)
    findings = (
        Finding(
            code="reasoning_leaked",
            severity="error",
            probe="reasoning",
            message="The model's thoughts arrive in content, ahead of a closing marker.",
            meaning="Clients that read the reasoning field get nothing, and their answers hold the thoughts.",
            look_alike="The model does think, and its budget did not run out.",
            fix="Set reasoning-parser: qwen3 under args.",
            curl=CURL,
        ),
        Finding(
            code="nccl_on_sockets",
            severity="warning",
            node="spark-b",
            message="NCCL uses TCP sockets, not RDMA.",
            evidence="spark-b:41:41 [0] NCCL INFO Using network Socket",
        ),
    )
    spans = [("prepare", 0, 6, ""), ("evict", 6, 22, ""), ("watch", 28, 640, ""), ("probe", 668, 19, "")]
    spans += [
        ("starting", 28, 50, "spark-a"),
        ("loading weights", 78, 440, "spark-a"),
        ("compiling", 518, 150, "spark-a"),
    ]
    spans += [("loading weights", 80, 200, "spark-b")]
    memory = {"memory_total": 121 * GIB, "available_before": 2 * GIB, "available_after": 117 * GIB}
    return Report(
        number=12,
        deployment="qwen35-122b",
        verdict="not_ready",
        summary="The server answers, but its reasoning leaks into the content.",
        trigger="up",
        user="ops@laptop",
        tool_version="0.1.0",
        started=datetime(2026, 3, 1, 10, tzinfo=UTC),
        seconds=687,
        engine="vllm",
        model="Qwen/Qwen3.5-122B-A10B-FP8",
        revision="4f1c" * 10,
        image="demo/vllm:latest",
        endpoint="http://192.0.2.10:30000/v1",
        restarted=True,
        findings=findings,
        stopped=(
            Stopped(
                node="spark-a",
                kind="unit",
                name="glm.service",
                reason="under evict",
                restart="sudo systemctl start glm.service",
            ),
            Stopped(node="spark-b", kind="process", name="VLLM::EngineCore", reason="a model server on the GPU"),
        ),
        nodes=tuple(
            NodeReport(name=name, image_id="sha256:" + "9ab3" * 16, **memory) for name in ("spark-a", "spark-b")
        ),
        ranks=(
            RankReport(
                name="head",
                node="spark-a",
                role="server",
                command="vllm serve /models/demo --port 30000 --tensor-parallel-size 2",
            ),
        ),
        phases=tuple(Phase(name=name, start=start, seconds=seconds, rank=rank) for name, start, seconds, rank in spans),
        readiness=Readiness(
            verdict="not_ready",
            url="http://192.0.2.10:30000/v1",
            model="demo",
            engine="vllm",
            findings=findings[:1],
            probes=(
                ProbeResult(
                    name="reasoning",
                    outcome="failed",
                    required=True,
                    summary="Thoughts are in content.",
                    exchanges=(leak,),
                ),
                ProbeResult(
                    name="schema",
                    outcome="passed",
                    required=False,
                    summary="Valid with more room.",
                    exchanges=arms,
                    arms=arms,
                ),
            ),
            first_token_seconds=0.31,
            tokens_per_second=24.6,
            requests=4,
            completion_tokens=380,
            seconds=19,
        ),
        restores=(Restore(deployment="glm", source=9, number=13, verdict="ready", summary="It answers again."),),
        next_step="orchestrate rollback",
    ).model_copy(update=changes)


def report_saying(text):
    """The same, with `text` in every field that holds text."""

    def replaced(value, key=""):
        if isinstance(value, dict):
            return {name: replaced(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [replaced(item) for item in value]
        return text if isinstance(value, str) and key not in _CLOSED else value

    return Report.model_validate(replaced(report().model_dump()))
