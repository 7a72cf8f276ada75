"""An engine is one file, and no other code knows it by name."""

import ast
import re

from orchestrator.engines import ENGINES
from tests.config.support import ROOT

PACKAGE = ROOT / "orchestrator"
# The importer, and what reads engines' logs and errors.
MAY_NAME = ("engines/", "authoring/community/", "diagnosis/milestones.py", "preflight/answers.py", "cli/explain.py")
NAME = re.compile(r"(?<!spark-)vllm|sglang|llama|trtllm|tensorrt", re.IGNORECASE)


def engines_named(source):
    """In names and in strings. Docstrings and comments may explain with an engine."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    words = (value for node in nodes if node not in docstrings for _, value in ast.iter_fields(node))
    return [word for word in words if isinstance(word, str) and (NAME.search(word) or word.split(".")[-1] in ENGINES)]


def test_only_engines_names_an_engine():
    assert len(engines_named('"""vLLM"""\nfrom a import sglang\nx = f"{y} llama.cpp" if z == "vllm" else 0')) == 3
    sources = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    named = {name: engines_named(path.read_text()) for name, path in sources.items() if not name.startswith(MAY_NAME)}
    assert {name: words for name, words in named.items() if words} == {}
    assert [path.name for path in PACKAGE.rglob("*.sh") if NAME.search(path.read_text())] == []
