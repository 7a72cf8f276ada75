"""`--set KEY=VALUE`: edits to a recipe's tree, made before it is checked."""

from orchestrator.config.document import parse
from orchestrator.config.shape import flags_of, keyword
from orchestrator.config.tree import Map, Text, Tree, bad_file
from orchestrator.engines.flags import Flags
from orchestrator.errors import Refusal

_DOTTED_KEYS = ("args", "env", "patches", "labels")


def apply_setting(recipe: Map, setting: str) -> None:
    """An empty value removes the key."""
    path, equals, value = setting.partition("=")
    where = f"--set {path}"
    if not equals or not all(path.split(".")) or path.count(".") > 16:
        raise bad_file(where, "A setting is KEY=VALUE.", "Write it as in --set args.max-model-len=8192.", "bad_setting")
    flags = flags_of(keyword(str(recipe.get("engine"))), path.startswith("router."))
    section, parent = recipe, ""
    while True:
        step, _, rest = path.partition(".")
        key = _existing_key(section, step, parent, flags)
        if parent in _DOTTED_KEYS and not isinstance(section.get(key), Map):
            step, rest = path, ""
            key = _existing_key(section, step, parent, flags)
        if not rest:
            break
        if key not in section and not value:
            return
        old = section.get(key)
        inner = Map(old) if isinstance(old, Map) else Map()
        inner.where = old.where if isinstance(old, Map) else where
        if key == "container" and isinstance(old, Text) and old:
            inner[Text("image", old.where)] = old
        section[Text(key, where)] = inner
        section, parent, path = inner, key, rest
    section.pop(key, None)
    if value:
        section[Text(step, where, plain=True)] = _value(value, where, is_text=parent == "env")


def _existing_key(section: Map, step: str, parent: str, flags: Flags) -> str:
    """The file's own spelling of a key, so that a setting replaces it instead of joining it."""

    def meaning(key: str) -> str:
        if parent == "args":
            return flags.long_name(flags.key(key)).removeprefix("no-")
        return key if parent in _DOTTED_KEYS else key.replace("-", "_")

    return next((key for key in section if meaning(key) == meaning(step)), step)


def _value(text: str, where: str, is_text: bool) -> Tree:
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise bad_file(where, "The value is not UTF-8 text.", "Type it again.", "bad_setting")
    if not is_text and text[0] + text[-1] in ("[]", "{}", '""', "''"):
        try:
            return parse(text, lambda _: where)
        except Refusal:
            pass  # A template such as `{{ x }}` is text.
    return Text(text, where, plain=True)
