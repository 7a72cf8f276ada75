"""Asks an engine, with its own code, whether it would take a command. No weights are loaded.

Unlike its neighbours it runs inside a rank's world, on the engine's interpreter. Each answer is a tagged line, so the
early ones count even if the engine later crashes.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

TAG = "orchestrate-check:"


class Rejected(BaseException):
    """Not an Exception, so that no handler of the engine's takes it."""


def say(key: str, value: object = "", most: int = 3000) -> None:
    sys.stdout.flush()
    os.write(1, f"\n{TAG}{key} {' '.join(str(value).split())[:most]}\n".encode(errors="replace"))


def reject(_: argparse.ArgumentParser, message: str) -> NoReturn:
    raise Rejected(message)


def note_options() -> set[str]:
    """The set fills with the flags of each parser that refuses any other."""
    options: set[str] = set()
    parse = argparse.ArgumentParser.parse_args

    def noting(parser: argparse.ArgumentParser, *args: Any, **keywords: Any) -> Any:
        options.update(parser._option_string_actions)
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction) and "serve" in action.choices:
                options.update(action.choices["serve"]._option_string_actions)
        return parse(parser, *args, **keywords)

    argparse.ArgumentParser.parse_args = noting  # type: ignore[method-assign, assignment]
    return options


def parse_vllm(command: list[str]) -> Any:
    """Runs the real `vllm serve` up to the moment that it would start serving."""
    cli = importlib.import_module("vllm.entrypoints.cli.main")
    serve = importlib.import_module("vllm.entrypoints.cli.serve").ServeSubcommand
    parsed: list[Any] = []
    validate = serve.validate

    def checked(self: Any, args: Any) -> None:
        try:
            validate(self, args)
        except (TypeError, ValueError) as error:
            raise Rejected(error) from None

    serve.cmd, serve.validate, sys.argv = staticmethod(parsed.append), checked, command
    cli.main()
    args = parsed[0]
    args.model = args.model_tag or args.model
    return args


def vllm_parsers(args: Any) -> None:
    tools = ("vllm.tool_parsers", "vllm.entrypoints.openai.tool_parsers")
    kinds = [
        ("reasoning-parser", args.reasoning_parser, ("vllm.reasoning",), "Reasoning"),
        ("tool-call-parser", args.enable_auto_tool_choice and args.tool_call_parser, tools, "Tool"),
    ]
    for flag, name, modules, kind in kinds:
        for module in modules if name else ():
            # A version that keeps its parsers elsewhere is left to speak for itself at launch.
            with suppress(ImportError, AttributeError):
                manager = getattr(importlib.import_module(module), f"{kind}ParserManager")
                if plugin := getattr(args, f"{kind.lower()}_parser_plugin", None):
                    getattr(manager, f"import_{kind.lower()}_parser")(plugin)
                known = manager.list_registered()
                if name not in known:
                    say(flag, " | ".join([name, *sorted(known)]))
                break


def ask_vllm(command: list[str], has_model: bool) -> None:
    if b"vllm.entrypoints.cli.main" not in Path(shutil.which("vllm") or "").read_bytes() or "--omni" in command:
        say("unasked", "its `vllm` command is not vLLM's own")
        return
    # `python -c` looks in the working folder first, which may hold a checkout that the real command never sees.
    sys.path[:] = filter(None, sys.path)
    args = parse_vllm(command)
    say("flags")
    vllm_parsers(args)
    if has_model:
        importlib.import_module("vllm.engine.arg_utils").AsyncEngineArgs.from_cli_args(args).create_model_config()
        say("model")


def ask_sglang(command: list[str], has_model: bool) -> None:
    importlib.import_module("sglang.launch_server")
    if importlib.util.find_spec("sglang.srt.plugins"):
        importlib.import_module("sglang.srt.plugins").load_plugins()
    args = importlib.import_module("sglang.srt.server_args").prepare_server_args(command[3:])
    say("flags")
    if has_model:
        config = importlib.import_module("sglang.srt.configs.model_config").ModelConfig.from_server_args(args)
        importlib.import_module("sglang.srt.model_loader.utils").get_model_architecture(config)
        say("model")


def ask_router(command: list[str], _: bool) -> None:
    importlib.import_module("sglang_router.launch_router").parse_router_args(command[3:])
    say("flags")


def main(engine: str, command: list[str], has_model: bool, ray: bool) -> None:
    if ray:
        try:
            say("ray", f"Ray {importlib.metadata.version('ray')} on Python {platform.python_version()}")
        except importlib.metadata.PackageNotFoundError:
            say("ray" if importlib.util.find_spec("ray") else "no-ray")
    if not command:
        return
    ask = {"vllm": ask_vllm, "sglang": ask_sglang, "router": ask_router}[engine]
    argparse.ArgumentParser.error = reject  # type: ignore[method-assign, assignment]
    options = note_options()
    try:
        ask(command, has_model)
    except Rejected as error:
        say("rejected", error)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the head decides which are certain.
        say("raised", f"{type(error).__name__}: {error}")
    say("options", " ".join(sorted(options)), most=1_000_000)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    say("finished")
    os._exit(0)
