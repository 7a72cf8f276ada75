"""An embedding or reranking model puts a related text above an unrelated one."""

import math
from typing import Any

from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import Probe
from orchestrator.readiness.pulse import scores_in
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.reply import Reply, list_at
from orchestrator.readiness.server import EMBED, RERANK

QUERY = "What is the capital of France?"
DOCUMENTS = ["Whisk two eggs with sugar until pale.", "The capital of France is Paris."]
_POOLING_FIX = "Check the weights, and that the server pools and prompts as the model's card says."


def _post(probe: Probe, path: str, body: dict[str, Any]) -> Reply:
    reply = probe.record(probe.run.send(path, {"model": probe.run.server.model, **body}))
    if fault := transport_fault(reply):
        raise fault
    return reply


def _finite(values: list[Any]) -> bool:
    return all(type(value) in (int, float) and abs(value) < 1e30 for value in values)


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return [value / length for value in vector]


def _ranked(reply: Reply, unrelated: float, related: float) -> str:
    scores = f"The related text scores {related:.3g} and the unrelated one {unrelated:.3g}."
    if related <= unrelated:
        raise Fault("wrong_answer", scores, reply, fix=_POOLING_FIX)
    return scores


def embed(probe: Probe) -> str:
    reply = _post(probe, EMBED, {"input": [QUERY, *DOCUMENTS]})
    vectors = [list_at(entry, "embedding") for entry in list_at(reply.document, "data")]
    if len(vectors) != 3 or not all(vectors):
        raise Fault("server_error", "The reply does not hold one embedding for each text.", reply)
    if len(set(map(len, vectors))) > 1 or not all(_finite(vector) and any(vector) for vector in vectors):
        raise Fault("garbage_output", "An embedding is all zeros, not finite, or of another size.", reply)
    query, *documents = map(_unit, vectors)
    if query == documents[0]:
        raise Fault("garbage_output", "Different texts get the same embedding.", reply)
    return _ranked(reply, *(sum(a * b for a, b in zip(query, document, strict=True)) for document in documents))


def rerank(probe: Probe) -> str:
    reply = _post(probe, RERANK, {"query": QUERY, "documents": DOCUMENTS})
    scores = scores_in(reply)
    if scores.keys() != {0, 1}:
        raise Fault("server_error", "The reply does not hold one score for each document.", reply)
    if not _finite(list(scores.values())):
        raise Fault("garbage_output", "A score is not a finite number.", reply)
    return _ranked(reply, scores[0], scores[1])
