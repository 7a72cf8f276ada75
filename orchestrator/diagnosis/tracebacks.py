"""Follows Python tracebacks through a log in which several processes write at once, each behind any prefix."""

import re
from collections import deque
from dataclasses import dataclass, field

PREFIX = 400
"""No prefix is longer than this."""
_WRITER = re.compile(r"pid=\d+(?:, ip=[\d.]+)?(?=\))|\[rank\d+\]")
_ADDRESS = re.compile(r"(?:pid=\d+, ip=|and address: )([\d.]+)")
_FRAME = re.compile(r'(?:  )?File "([^"]{1,400})", line \d+(?:, in (\S+))?')
_NAME = r"(?:[A-Za-z_]\w*+\.)*+"
_ANY_EXCEPTION = re.compile(rf"(?:{_NAME}_?[A-Z]\w*[a-z]\w*|(?:\w++\.)++\w*(?:error|timeout))(?:\(\w+\))?(?=: |:?\s*$)")
# Without a traceback to lean on, the name must be plain, and follow something that ends as prefixes do.
_LONE_EXCEPTION = re.compile(
    rf"(?:^|(?<=[\])|:>\dZF-]\s))\s{{0,8}}({_NAME}(?:[A-Z]\w*Error|(?:[A-Z]\w*)?Exception))(?=: |\s*$)"
)
# A name that ends a sentence is only quoted: "Could not export, status: RpcError: ...".
_PROSE = re.compile(r" [a-z]++ [a-z]++ [a-z]")
_SURVIVED = re.compile(r"Exception ignored |_report_usage_worker|Can not initialize OpenAIServingResponses.*Traceback")
_REQUEST = re.compile(
    r"/(?:starlette|fastapi|aiohttp|renderers|tool_parsers?|function_call)/|uvicorn/protocols"
    r"|/(?:serving\w*|api_router)\.py"
)
_MODEL = re.compile(r"/worker/|_worker\.py|model_executor/|model_runner")
_LIFE = 100
"""For how many lines after its last frame a traceback may go on."""
_WRITERS = 64
_QUOTED = 300


@dataclass
class Trace:
    exception: str = ""
    """Its name, and the start of its message."""
    address: str = ""
    """Of the Ray node that raised it."""
    uncaught: bool = False
    ignored: bool = False
    """Raised where the server goes on: in a destructor, the usage report or an optional route."""
    in_request: bool = False
    in_model: bool = False
    chained: bool = False
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=12))
    column: int | None = None
    """Where the prefix ends."""


def writer_of(line: str) -> str:
    """Which process wrote a line, as far as its prefix says."""
    if "pid=" not in line and "[rank" not in line:
        return ""
    marks = _WRITER.findall(line, 0, PREFIX)
    # Once a Ray worker has a title, vLLM repeats its pid after Ray's own mark.
    repeated = len(marks) > 1 and marks[-1] == marks[-2].partition(",")[0]
    return " ".join(marks[:-1] if repeated else marks)


def address_in(line: str) -> str:
    match = _ADDRESS.search(line, 0, 2 * PREFIX)
    return match[1] if match else ""


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[str, Trace] = {}
        self._watching = 0
        self._ignored_by: str | None = None
        """The writer of the last exception, if it was ignored; so are the rest of its chain."""

    def feed(self, line: str) -> Trace | bool:
        """The exception that the line raises, or else whether the line is only part of a traceback."""
        if self._watching:
            self._watching -= 1
        elif "Error" in line or "xception" in line or 'File "' in line or "ray::" in line or "Traceback" in line:
            self._open.clear()
        else:
            return False
        writer = writer_of(line)
        trace = self._open.get(writer)
        if (at := line.find('File "', 0, PREFIX)) >= 0 and (frame := _FRAME.search(line, max(at - 2, 0))):
            self._frame(self._trace(writer), frame)
            return True
        if trace and trace.column is not None:
            if line.startswith("  ", trace.column):
                trace.tail.append(line[trace.column : trace.column + PREFIX])
                return True
            if _ANY_EXCEPTION.match(line, trace.column, trace.column + PREFIX):
                return self._close(writer, line, trace.column)
        if "ray::" in line and (address := address_in(line)):
            self._open.pop(writer, None)
            self._trace(writer).address = address
        elif _SURVIVED.search(line, 0, PREFIX):
            self._trace(writer).ignored = True
        elif "above exception" in line:
            trace = self._trace(writer)
            trace.chained, trace.ignored = True, self._ignored_by == writer
        elif ("Error" in line or "Exception" in line) and (lone := _LONE_EXCEPTION.search(line, 0, PREFIX)):
            is_quoted = not trace and _PROSE.search(line, 0, lone.start(1))
            return False if is_quoted else self._close(writer, line, lone.start(1))
        return False

    def _trace(self, writer: str) -> Trace:
        self._watching = _LIFE
        if writer not in self._open:
            if len(self._open) >= _WRITERS:
                del self._open[next(iter(self._open))]
            self._open[writer] = Trace()
        return self._open[writer]

    def _frame(self, trace: Trace, frame: re.Match[str]) -> None:
        path, function = frame.groups()
        if trace.column is None:
            entry = function in ("<module>", "_run_module_as_main", "lifespan")
            trace.uncaught = entry or (function == "_bootstrap" and "multiprocessing" in path)
        trace.column = frame.start()
        trace.tail.append(frame[0])
        trace.in_request = trace.in_request or bool(_REQUEST.search(path))
        trace.in_model = trace.in_model or bool(_MODEL.search(path))

    def _close(self, writer: str, line: str, column: int) -> Trace:
        trace = self._open.pop(writer, None) or Trace()
        self._ignored_by = writer if trace.ignored else None
        if line.find("RayTaskError", column, column + PREFIX) >= 0:  # The remote traceback follows.
            self._trace(writer).address = address_in(line)
        text = line[column : column + _QUOTED + 1].rstrip()
        trace.column, trace.exception = column, text if len(text) <= _QUOTED else text[:_QUOTED] + "..."
        return trace
