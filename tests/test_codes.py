"""The pages of codes list every code that the source can give, and no other."""

import ast
import re
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

from orchestrator.findings import SEVERITIES
from orchestrator.preflight import answers
from orchestrator.readiness.advice import ADVICE
from tests.released.codes import BUILT_FROM_PARTS, possible_codes

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "orchestrator"
# These reach a finding through a return value or a loop, which the search below does not follow.
INDIRECT = {"engine_exception", "slow_compile", "slow_weight_loading"}


def listed(page):
    """The codes in the first column of its tables."""
    cells = re.findall(r"^\| (`[^|]*)\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return [code for cell in cells for code in re.findall(r"`(\w+)`", cell)]


def literals(node):
    if isinstance(node, ast.IfExp):
        return literals(node.body) | literals(node.orelse)
    if isinstance(node, ast.BoolOp):
        return set().union(*map(literals, node.values))
    is_word = isinstance(node, ast.Constant) and re.fullmatch(r"[a-z][a-z0-9_]+", str(node.value))
    return {node.value} if is_word else set()


def last_name(node):
    return ast.unparse(node.body if isinstance(node, ast.IfExp) else node).rpartition(".")[2]


def parameters(node):
    if isinstance(node, ast.FunctionDef):
        return [one.arg for one in node.args.args if one.arg not in ("self", "cls")]
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return parameters(member)
    return [last_name(member.target) for member in node.body if isinstance(member, ast.AnnAssign)]


def given_as_code(sources):
    """Every literal that goes to an argument, a variable or a key named `code`."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    places, found = defaultdict(set), set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and "code" in parameters(node):
            places[node.name].add(parameters(node).index("code"))
    for node in nodes:
        # As in `report = error if certain else warning`.
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.IfExp):
            places[last_name(node.targets[0])] |= places[last_name(node.value)]
    for node in nodes:
        match node:
            case ast.keyword(arg="code"):
                found |= literals(node.value)
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if last_name(target) == "code":
                found |= literals(node.value)
            case ast.Dict():
                found.update(
                    *(literals(v) for k, v in zip(node.keys, node.values, strict=True) if "code" in literals(k))
                )
            case ast.Call():
                # Where functions share a name, the later place is the code's if it holds a literal.
                given = [literals(node.args[at]) for at in sorted(places[last_name(node.func)]) if at < len(node.args)]
                found |= next(filter(None, reversed(given)), set())
    return found - set(SEVERITIES) | {"error"}


def existing():
    files = [tomllib.loads(path.read_text()) for path in PACKAGE.rglob("*.toml")]
    signatures = {entry["code"] for file in files for entry in file["signature"] if "code" in entry}
    written = given_as_code(path.read_text() for path in PACKAGE.rglob("*.py"))
    return {*written, *signatures, *ADVICE, *answers._FIXES, *BUILT_FROM_PARTS, *INDIRECT}


def test_the_pages_list_exactly_the_codes_that_exist():
    documented, real = {*listed("codes.md"), *listed("findings.md")}, existing()
    assert sorted(real - documented) == [], "add these to docs/codes.md"
    assert sorted(documented - real) == [], "no source gives these"
    assert possible_codes(PACKAGE) >= INDIRECT


def test_no_code_is_listed_twice():
    assert [code for code, times in Counter(listed("codes.md")).items() if times > 1] == []


def test_a_code_is_found_however_it_is_given():
    source = """
def warn(node, code): ...
class Fault:
    def __init__(self, code, message): ...
warn("spark", "by_place")
Fault("one_way" if x else "other_way", "message")
Refusal("message", code=known or "by_name")
fault.code = "assigned"
finding.model_copy(update={"code": "copied", "node": "spark"})
"""
    assert given_as_code([source]) == {"by_place", "one_way", "other_way", "by_name", "assigned", "copied", "error"}
