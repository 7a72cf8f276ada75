"""Mods and patches: the files beside a recipe whose bytes become part of its spec."""

import base64
import os
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from orchestrator.config.lookup import config_dir, home_expanded
from orchestrator.config.spec import File, Mod
from orchestrator.errors import Refusal
from orchestrator.text import MIB

MAX_BYTES = 32 * MIB
MAX_FILES = 2000
_LEFT_OUT = {".git", "__pycache__", ".DS_Store", "__MACOSX"}
_LEVELS_UP = 4


def mod_name(reference: str) -> str:
    return PurePosixPath(reference).name.removesuffix(".zip")


def find_mod(reference: str, folder: Path) -> Path | None:
    """Community recipes name mods from their repository's root, which is some way above the recipe."""
    path = home_expanded(reference)
    inside_mods = Path("mods", *path.parts[path.parts[0] == "mods" or reference[0] == "@" :]) if path.parts else path
    above = folder.resolve().parents[:_LEVELS_UP]
    candidates = [folder / path, folder / inside_mods]
    if path.parts[:1] == ("mods",):
        candidates.append(folder.joinpath(*path.parts[1:]))
    # Anyone can write to a folder such as /tmp, and a mod runs as root in the container.
    candidates += [parent / inside_mods for parent in above if not parent.stat().st_mode & stat.S_IWOTH]
    candidates.append(config_dir() / inside_mods)
    return next((found for found in candidates if found.is_dir() or (found.suffix == ".zip" and found.is_file())), None)


class AssetReader:
    """Reads one recipe's files, within one limit for them all."""

    def __init__(self) -> None:
        self._bytes = self._files = 0

    def mod(self, name: str, path: Path) -> Mod:
        files = self._folder(path) if path.is_dir() else self._archive(path)
        if "run.sh" not in files:
            raise Refusal(f"The mod {path} has no run.sh.", "A mod is a folder that holds run.sh.", code="bad_mod")
        if base64.b64decode(files["run.sh"].base64).partition(b"\n")[0].endswith(b"\r"):
            message = f"{path / 'run.sh'} has Windows line endings, which bash cannot run."
            raise Refusal(message, "Save it with LF line endings.", code="bad_mod")
        return Mod(name=name, files=dict(sorted(files.items())))

    def file(self, path: Path) -> File:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Refusal(f"{path} is not a regular file.", "Remove it, or name a file.", code="bad_mod")
        self._spend(path, status.st_size)
        return _file(path.read_bytes(), status.st_mode)

    def _spend(self, path: Path, size: int) -> None:
        self._bytes, self._files = self._bytes + size, self._files + 1
        if self._bytes > MAX_BYTES or self._files > MAX_FILES:
            message = f"With {path}, mods and patches pass the limit of {MAX_BYTES // MIB} MiB or {MAX_FILES} files."
            raise Refusal(message, "Put large files in the image or in `container.volumes`.", code="bad_mod")

    def _folder(self, root: Path) -> dict[str, File]:
        files = {}
        for parent, folders, names in os.walk(root):
            folders[:] = [name for name in folders if name not in _LEFT_OUT]
            for path in (Path(parent, name) for name in [*folders, *names] if name not in _LEFT_OUT):
                # A mod from a stranger must not carry off the user's other files.
                if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root.resolve())):
                    message = f"{path} is a link to something other than a file of the same mod."
                    raise Refusal(message, "Copy what it points to into the mod.", code="bad_mod")
                if not path.is_dir():
                    files[path.relative_to(root).as_posix()] = self.file(path)
        return files

    def _archive(self, path: Path) -> dict[str, File]:
        files = {}
        try:
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    name = PurePosixPath(entry.filename)
                    if name.is_absolute() or ".." in name.parts:
                        raise zipfile.BadZipFile(f"{name} would land outside the mod")
                    if not entry.is_dir() and not _LEFT_OUT & set(name.parts):
                        self._spend(path, entry.file_size)
                        files[str(name)] = _file(archive.read(entry), entry.external_attr >> 16)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise Refusal(f"{path} cannot be unpacked: {error}.", "Use a folder instead.", code="bad_mod") from None
        if len({name.partition("/")[0] for name in files}) == 1 and all("/" in name for name in files):
            return {name.partition("/")[2]: file for name, file in files.items()}
        return files


def _file(data: bytes, mode: int) -> File:
    return File(base64=base64.b64encode(data).decode(), executable=bool(mode & stat.S_IXUSR))
