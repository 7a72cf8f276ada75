"""From what a trial printed to findings. Only what the engine is certain to say again at launch is an error."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping

from orchestrator.findings import Finding
from orchestrator.nodes.scripts.examine import TAG
from orchestrator.nodes.shell import Completed
from orchestrator.rollout.plan import Rank
from orchestrator.rollout.preflight.found import error, unknown

Answers = Mapping[str, str]
_NEWER = "Use a newer image, or a mod that adds the model."
_TOOLKIT = "Install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure`, and restart Docker."
_FLAGS = "Correct the recipe's `args`, or use the image that they were written for."
_BEFORE_THE_SCRIPT = (
    (
        r"orchestrate: (mod .*|the before script) failed with status",
        "mod_failed",
        "Mend it, or use the image that it was written for.",
    ),
    (
        r"could not select device driver|nvidia-container-cli|unresolvable CDI|no known GPU vendor",
        "gpu_access",
        _TOOLKIT,
    ),
    (r"exec format error", "image_architecture", "Use an image built for this machine."),
    (r"exec:? \"?bash\"?.*(not found|No such file)", "image_no_bash", "Use an image that has bash."),
    (
        r"error gathering device information|invalid (volume|mount|argument|ulimit)|unknown capability|error mounting",
        "container_rejected",
        "Correct the recipe's `container` or `patches`.",
    ),
)
_RAISED = (
    (
        r"does not recognize this architecture|are not supported for now|unknown model architecture"
        r"|has no SGlang implementation|Cannot find model module",
        "architecture_unknown",
        _NEWER,
    ),
    (r"Unknown quantization method", "quantization_unknown", _NEWER),
    (
        r"trust_remote_code=True",
        "remote_code_needed",
        "Add `trust-remote-code: true` to `args`, if you trust the model's code.",
    ),
    (
        r"is greater than the derived (max_model_len|context_length)|does not match the quantization method",
        "flag_rejected",
        _FLAGS,
    ),
)
_BROKEN_IMPORT = r"(ModuleNotFoundError|ImportError: cannot import name|SyntaxError|IndentationError)"


def read_answers(output: str) -> dict[str, str]:
    return dict(re.findall(rf"^{TAG}(\S+) ?(.*)$", output, re.MULTILINE))


def is_settled(answers: Answers) -> bool:
    """Whether asking again would give the same answer, as it need not after a crash or a lack of memory."""
    return "finished" in answers and not {"raised", "failed", "no-gpu"} & set(answers)


def could_not_start(rank: Rank, done: Completed) -> Finding:
    lines = [line.strip() for line in f"{done.output}\n{done.errors}".splitlines() if line.strip()]
    for pattern, code, fix in _BEFORE_THE_SCRIPT:
        if hits := [index for index, line in enumerate(lines) if re.search(pattern, line, re.IGNORECASE)]:
            said = " | ".join(lines[max(hits[0] - 3, 0) : hits[0] + 1]) if code == "mod_failed" else lines[hits[0]]
            return error(code, rank.node, f"a trial of {rank.name} did not start: {said[-800:]}", fix)
    return unknown(rank.node, "the engine", lines[-1][:500] if lines else f"a trial ended with status {done.status}")


def judge(rank: Rank, world: str, answers: Answers) -> Iterator[Finding]:
    """`world` is what to call the image or the environment."""
    node = rank.node
    if "no-gpu" in answers:
        said = answers["no-gpu"]
        is_certain = re.search("Failed to initialize NVML|No devices were found", said)
        yield (
            error("gpu_access", node, f"{world} sees no GPU: {said}", _TOOLKIT)
            if is_certain
            else unknown(node, "the GPU", said)
        )
    if "no-ray" in answers or answers.get("missing") == "ray":
        fix = "Remove `ray` from the recipe to use vLLM's own multi-node mode, or use an image that has Ray."
        yield error("ray_missing", node, f"{world} has no Ray.", fix)
    if (program := answers.get("missing", "ray")) != "ray":
        yield error("engine_missing", node, f"{world} has no `{program}` on its PATH.", "Check `engine` and the image.")
    if "rejected" in answers:
        yield error("flag_rejected", node, f"{world} rejects the flags: {answers['rejected'][:800]}", _FLAGS)
    if said := answers.get("failed", ""):
        if refusal := re.search(r"error(: invalid argument| while handling argument).*?(?=\s+usage:|$)", said):
            yield error("flag_rejected", node, f"{world} rejects the flags: {refusal[0][:800]}", _FLAGS)
        else:
            yield unknown(node, "the flags", said[-500:])
    for flag in ("reasoning-parser", "tool-call-parser"):
        if flag in answers:
            name, known = json.loads(answers[flag])
            nearest = difflib.get_close_matches(name, known, cutoff=0.5) or known
            yield error("parser_unknown", node, f"{world} has no {flag} named {name}.", f"It has {', '.join(nearest)}.")
    if "raised" in answers:
        yield _raised(node, world, answers)
    if "unasked" in answers:
        yield unknown(node, "the flags and the architecture", answers["unasked"])
    if not {"finished", "missing"} & set(answers):
        yield unknown(node, "the model" if "flags" in answers else "the flags", "the engine ended or ran out of time")


def _raised(node: str, world: str, answers: Answers) -> Finding:
    said = re.sub(
        r"^ValidationError: \d+ validation errors? for \w+ Value error, | \[type=value_error.*", "", answers["raised"]
    )
    brief = re.split(r" Supported architectures| This could be because", said)[0][:600]
    for pattern, code, fix in _RAISED:
        if re.search(pattern, said, re.IGNORECASE):
            return error(code, node, f"{world} cannot run this model: {brief}", fix)
    if "flags" not in answers and re.match(_BROKEN_IMPORT, said):
        return error(
            "engine_broken", node, f"{world} cannot start the engine: {brief}", "Check the mods, or rebuild the image."
        )
    return unknown(node, "the model" if "flags" in answers else "the flags", brief)
