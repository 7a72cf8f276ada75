"""One route and one way of replying, on which conversations are played."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.readiness.agents.calls import sound_calls
from orchestrator.readiness.agents.script import PLAIN
from orchestrator.readiness.conversation import Conversation
from orchestrator.readiness.fault import NO_VERDICT, Fault
from orchestrator.readiness.probe import ATTEMPTS, Judge, Probe
from orchestrator.readiness.questions import Question
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.routes import CHAT, Route
from orchestrator.readiness.run import Query
from orchestrator.threads import together

# The least that `/v1/responses` takes.
FEWEST_TOKENS = 16
# What nobody asked for must not hold up the verdict. A reply that is cut off still shows what reached the model.
UNASKED_THOUGHT, UNASKED_ANSWER = 512, 160
_GONE = ("unreachable", "generation_hung")
_PADDING = "_then_the_river_and_the_mill_and_the_road_to_the_sea"


@dataclass(frozen=True)
class Player:
    probe: Probe
    route: Route
    stream: bool = True
    quick: bool = False
    """Thinking is turned off, where that is known to work. Only chat completions have a switch that engines share."""

    def request(self, conversation: Conversation, *answers: str) -> Query:
        run = self.probe.run
        off = self.quick and self.route is CHAT and run.can_switch and not run.ledger.misroutes(thinking=False)
        question = Question(conversation.question.text, answers, brief=bool(answers))
        query = Query(question, False if off else None, stream=self.stream, conversation=conversation, route=self.route)
        if self.probe.required:
            return query
        return replace(query, most_tokens=UNASKED_ANSWER if off and not run.thinks(False) else UNASKED_THOUGHT)

    def ask(self, request: Query, judge: Judge | None = None, attempts: int = ATTEMPTS) -> Reply:
        """Whatever else is judged, any call in the reply must be sound."""

        def judged(request: Query, reply: Reply) -> Fault | None:
            return sound_calls(request, reply) or (judge(request, reply) if judge else None)

        try:
            return self.probe.ask(request, judged, attempts)
        except Fault as fault:
            if self.probe.required or fault.code != "budget_exhausted" or not fault.reply or fault.reply.failure:
                raise
            return fault.reply

    def glance(self, request: Query) -> Reply:
        """Unjudged, and with no room to answer: for its status and the size of its prompt."""
        return self.probe.send(replace(request, max_tokens=FEWEST_TOKENS))

    def reaches(self, request: Query, mark: str) -> bool | None:
        """Whether the text at `mark` is in the prompt, which must then grow with it. None if no count tells."""
        assert request.conversation

        def size(conversation: Conversation) -> int | None:
            return self.glance(replace(request, conversation=conversation)).prompt_tokens

        conversation, question = request.conversation, request.conversation.question.text.rpartition("\n")[2]
        plain, padded = size(conversation), size(conversation.replacing(mark, mark + _PADDING))
        if not (plain and padded):
            return None
        if plain != padded:
            return True
        return None if size(conversation.replacing(question, question + _PADDING)) in (plain, None) else False

    def play(self, scene: Callable[["Player"], object]) -> Fault | None:
        """A fault ends only its own scene. One that leaves the whole probe without a verdict is returned."""
        try:
            scene(self)
        except Fault as fault:
            if fault.code in (*NO_VERDICT, *_GONE):
                return fault
            if fault.reply and fault.reply.failure and transport_fault(self.glance(self.request(PLAIN))):
                return fault
            self.probe.note(fault)
        return None


def play_all(scenes: Iterable[tuple[Player, Callable[[Player], object]]]) -> None:
    endings = together(partial(player.play, scene) for player, scene in scenes)
    if faults := sorted(filter(None, endings), key=lambda fault: fault.code in NO_VERDICT):
        raise faults[0]
