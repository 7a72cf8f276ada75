"""What the recipe adds: its clients' parameters, its own questions, a long prompt and floors on speed."""

from functools import partial
from typing import Any

from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import Probe
from orchestrator.readiness.questions import COUNT, FILLER, Question
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.run import Query
from orchestrator.readiness.server import Server
from orchestrator.threads import together

SLOWEST_PREFILL = 100
FILLER_TOKENS = 18


def sampling(probe: Probe) -> str:
    fields = probe.run.expected.sampling
    question = probe.run.known[0]

    def refusal(extra: dict[str, Any]) -> Fault | None:
        reply = probe.send(Query(question, extra=extra, max_tokens=32))
        fault = transport_fault(reply)
        if fault and fault.code not in ("request_rejected", "server_error"):
            raise fault
        return fault

    fault = refusal(fields) and refusal(fields)
    if fault is None:
        return f"The server accepts {', '.join(fields)}."
    if plain := refusal({}):
        raise plain
    culprits = [name for name in fields if refusal({name: fields[name]})]
    joiner = " and " if culprits else " together with "
    culprits = culprits or [name for name in fields if not refusal({k: v for k, v in fields.items() if k != name})]
    names = joiner.join(f"`{name}`" for name in culprits or fields)
    fix = f"Have clients stop sending {names}, or start the server without the feature that conflicts."
    raise Fault("request_rejected", f"The server rejects {names}. {fault.message}", fault.reply, fix=fix)


def questions(probe: Probe) -> str:
    own = probe.run.expected.questions
    together(partial(probe.ask, Query(Question(pair.ask, (pair.expect.strip(),)))) for pair in own)
    return f"Each of the recipe's {len(own)} questions got its answer."


def filler_tokens(server: Server) -> float:
    return (server.count_tokens(FILLER * 10) or FILLER_TOKENS * 10) / 10


def long_prompt(probe: Probe) -> str:
    run, question = probe.run, probe.run.known[0]
    tokens = run.expected.long_prompt or 0
    if run.server.context and tokens > run.server.context:
        message = f"The server's context is {run.server.context} tokens, too few for a prompt of {tokens}."
        raise Fault("request_rejected", message, fix="Raise the server's context, or lower `ready.long_prompt`.")
    each = filler_tokens(run.server)
    # Leave room to answer when the prompt is as long as the context.
    size = min(tokens, (run.server.context or 10**9) - 256)
    text = f"{FILLER * int(size / each)}\n\n{question.text}"
    request = Query(question._replace(text=text), thinking=False, patience=tokens / SLOWEST_PREFILL)
    reply = probe.ask(request)
    return f"Answered after a prompt of {reply.prompt_tokens or f'about {size}'} tokens, in {reply.seconds:.1f} s."


def speed(probe: Probe) -> str:
    """The best of up to three requests, each alone: warm-up and other clients only ever slow one down."""
    expected = probe.run.expected
    fastest, soonest = 0.0, float("inf")
    for _ in range(3):
        reply = probe.send(Query(COUNT, max_tokens=128))
        if fault := transport_fault(reply):
            raise fault
        fastest = max(fastest, reply.tokens_per_second or reply.tokens / reply.seconds)
        soonest = min(soonest, reply.first_token or reply.seconds)
        if fastest < (expected.min_tokens_per_second or 0):
            missed = f"{fastest:.1f} tokens a second is under the floor of {expected.min_tokens_per_second:g}."
        elif soonest > (expected.max_first_token or soonest):
            missed = f"The first token took {soonest:.2f} s, over the limit of {expected.max_first_token:g} s."
        else:
            return f"{fastest:.1f} tokens a second, and the first after {soonest:.2f} s."
    raise Fault("too_slow", missed, reply)
