"""Finds a model's copies on a node, and says what each lacks and which of its files are damaged."""

from __future__ import annotations

import hashlib
import json
import math
import mmap
import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable

FORMAT = 4
SAMPLES = 256
PARTIAL = ".orchestrate-partial"
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
CONFIGS = ("config.json", "params.json")
TOKENIZER = re.compile(r"token(?!izer_config|s_map|s\.json)|vocab|tekken|\.model")
PART = re.compile(r"-(\d+)-of-(\d+)(?=\.\w+$)")
NEVER_A_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)
# llama.cpp's marks for a draft that lies beside its model.
DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-[^/]*$")
# By ggml type: the values in a block, and its bytes.
GGML_BLOCKS = {
    0: (1, 4),
    1: (1, 2),
    2: (32, 18),
    3: (32, 20),
    6: (32, 22),
    7: (32, 24),
    8: (32, 34),
    10: (256, 84),
    11: (256, 110),
    12: (256, 144),
    13: (256, 176),
    14: (256, 210),
    16: (256, 66),
    17: (256, 74),
    18: (256, 98),
    19: (256, 50),
    20: (32, 18),
    21: (256, 110),
    22: (256, 82),
    23: (256, 136),
    30: (1, 2),
    39: (32, 17),
}
GGUF_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
GGUF_STRING, GGUF_ARRAY = 8, 9


def all_parts(name: str) -> list[str]:
    """Every file of the split that `name` belongs to."""
    part = PART.search(name)
    if not part or not 0 < int(part[2]) < 10000:
        return [name]
    return [PART.sub(f"-{n:0{len(part[1])}}-of-{part[2]}", name) for n in range(1, int(part[2]) + 1)]


def choose_gguf(names: Iterable[str], quant: str) -> list[str]:
    """The parts of the GGUF that `quant` names: a quantisation, a file, or nothing for Q4_K_M or the only one."""
    files = [name for name in names if name.endswith(".gguf")]
    models = sorted({all_parts(name)[0] for name in files if not NEVER_A_MODEL.search(name)})
    models = [name for name in models if not DRAFT.search(name)] or models
    if quant.endswith(".gguf"):
        return all_parts(quant) if set(all_parts(quant)) & set(files) else []
    named = re.compile(rf"(^|[-._/]){re.escape(quant or 'Q4_K_M')}[-./]", re.IGNORECASE)
    fitting = [name for name in models if named.search(name)] or (models if not quant and len(models) == 1 else [])
    return all_parts(min(fitting, key=len)) if fitting else []


def choose_projector(names: Iterable[str], model: str) -> list[str]:
    """Of those in the model's folder or above it, the nearest, and then the one whose precision is most like it."""

    def bits(name: str) -> int:
        found = re.findall(r"[-._](?:I?Q|B?F|MXFP)(\d+)", name, re.IGNORECASE)
        return int(found[-1]) if found else 0

    found = [Path(name) for name in names if "mmproj" in name and name.endswith(".gguf")]
    near = [path for path in found if path.parent in Path(model).parents]
    near.sort(key=lambda path: (-len(path.parts), abs(bits(path.name) - bits(model)), path))
    return [str(path) for path in near[:1]]


def safetensors_size(data: mmap.mmap) -> int:
    (length,) = struct.unpack_from("<Q", data)
    if data[8:9] != b"{" or length > 100_000_000:
        raise ValueError
    if 8 + length > len(data):
        return int(8 + length)
    tensors = json.loads(data[8 : 8 + length])
    ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
    return int(8 + length + max(ends, default=0))


def gguf_size(data: mmap.mmap) -> int:
    """A lower bound where a tensor's type is newer than this file."""
    position = 0

    def take(layout: str) -> Any:
        nonlocal position
        values = struct.unpack_from("<" + layout, data, position)
        position += struct.calcsize("<" + layout)
        return values

    def skip(kind: int, count: int = 1) -> None:
        nonlocal position
        if kind in GGUF_SIZES:
            position += GGUF_SIZES[kind] * count
            return
        for _ in range(count):
            if kind == GGUF_ARRAY:
                skip(*take("IQ"))
            else:
                (length,) = take("Q")
                position += length

    magic, version, tensors, keys = take("4sIQQ")
    if magic != b"GGUF":
        raise ValueError
    if version not in (2, 3):
        return 0
    alignment, end = 32, 0
    for _ in range(keys):
        key, kind = take(f"{take('Q')[0]}sI")
        if key == b"general.alignment":
            (alignment,) = take("I")
        else:
            skip(kind)
    for _ in range(tensors):
        skip(GGUF_STRING)
        *shape, kind, offset = take(f"{take('I')[0]}QIQ")
        values, size = GGML_BLOCKS.get(kind, (1, 0))
        end = max(end, offset + math.prod(shape) // values * size)
    return -(-position // alignment) * alignment + end if tensors else position


def gguf_architecture(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        if key := re.search(rb"general\.architecture\x08\0{3}(.)\0{7}(.{64})", file.read(1 << 16), re.DOTALL):
            return key[2][: key[1][0]].decode(errors="replace")
    return ""


def damage(path: Path) -> str:
    measure = {".safetensors": safetensors_size, ".gguf": gguf_size}.get(path.suffix)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:23] == b"version https://git-lfs":
                return "is a Git LFS pointer, not the weights"
            needed = measure(data) if measure else 0
            return f"is truncated: it has {len(data):,} of {needed:,} bytes" if len(data) < needed else ""
    except PermissionError:
        return ""  # A container runs as root, and may read what this user cannot.
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, struct.error):
        return "has a damaged header" if path.stat().st_size else "is empty"


def dtypes(shards: Iterable[Path]) -> list[str]:
    found = set()
    try:
        for shard in shards:
            with shard.open("rb") as file:
                header = file.read(min(int.from_bytes(file.read(8), "little"), 100_000_000))
            found.update(re.findall(rb'"dtype"\s*:\s*"([A-Z]\w*)"', header))
    except OSError:
        return []
    return sorted(name.decode() for name in found)


def sample(path: Path) -> str:
    """Tells two checkpoints of one shape apart without reading them whole. A fine-tune may change few tensors."""
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        parts = (os.pread(file.fileno(), 8192, size * n // SAMPLES) for n in range(SAMPLES))
        return hashlib.sha256(b"".join(parts)).hexdigest()
    return ""


def read_json(path: Path) -> Any:
    """None if it is not a JSON object, and empty if it may not be read."""
    try:
        document = json.loads(path.read_bytes())
    except OSError:
        return {}
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


def choose_shards(folder: Path, names: list[str], damaged: dict[str, str]) -> list[str]:
    """A folder may hold the model in several formats, and one whole set is enough."""
    top = [name for name in names if "/" not in name]
    sets = []
    for index in (name for name in top if name.endswith((".safetensors.index.json", ".bin.index.json"))):
        listed = read_json(folder / index)
        if listed is None:
            damaged[index] = "is not valid JSON"
        elif isinstance(listed.get("weight_map"), dict) and listed["weight_map"]:
            sets.append(sorted({os.path.normpath(str(name)) for name in listed["weight_map"].values()}))
    weights = [name for name in top if name.endswith(WEIGHTS) and name != "training_args.bin"]
    sets += [[name] for name in weights if Path(name).stem in ("model", "consolidated", "pytorch_model")]
    if not sets:
        loose = [name for name in weights if name.endswith(".safetensors")] or weights
        # Some checkpoints count their parts from 0.
        from_zero = any(re.search(r"-0+-of-\d+\.", name) for name in loose)
        sets = [sorted({part for name in loose for part in ([name] if from_zero else all_parts(name))})]
    return min(sets, key=lambda shards: (len(set(shards) - set(names)), not "".join(shards).endswith(".safetensors")))


def list_files(folder: Path, only: list[str] | None) -> dict[str, os.stat_result]:
    paths = [] if only is None else [folder / name for name in only]
    for parent, children, names in os.walk(folder) if only is None else ():
        children[:] = [child for child in children if not child.startswith(".")]
        paths += [Path(parent, name) for name in names]
    found = {}
    for path in sorted(paths):
        with suppress(OSError):
            if path.is_file():
                found[str(path.relative_to(folder))] = path.stat()
    return found


def link_targets(path: Path) -> list[Path]:
    targets: list[Path] = []
    while path.is_symlink() and len(targets) < 40:
        path = Path(os.path.normpath(path.parent / os.readlink(path)))
        targets.append(path)
    return targets


def judge(folder: Path, names: list[str], want: dict[str, Any]) -> dict[str, Any]:
    damaged: dict[str, str] = {}
    needs, missing, config = want["needs"], [], {}
    if want["gguf"] is not None:
        shards = choose_gguf(names, want["gguf"])
    else:
        shards = choose_shards(folder, names, damaged) if "weights" in needs else []
    if "consolidated" in needs and not any(name.startswith("consolidated") for name in names):
        shards = []
    if "weights" in needs and not shards:
        missing.append("the weights")
    missing += [name for name in shards if name not in names]
    if "config" in needs and not set(CONFIGS) & set(names):
        missing.append("config.json")
    if "tokenizer" in needs and not any(TOKENIZER.search(name) for name in names):
        missing.append("a tokenizer")
    if "config.json" in names and want["gguf"] is None:
        config = read_json(folder / "config.json")
        if config is None:
            damaged["config.json"] = "is not valid JSON"
    elif want["gguf"] is not None and shards and shards[0] in names:
        config = {"general.architecture": gguf_architecture(folder / shards[0])}
    damaged.update({name: damage(folder / name) for name in shards if name in names})
    links = {name: link_targets(folder / name) for name in names}
    return {
        "shards": shards,
        "samples": {name: sample(folder / name) for name in shards if name in names},
        "dtypes": dtypes(folder / name for name in shards if name.endswith(".safetensors")),
        "missing": missing,
        "damaged": {name: why for name, why in damaged.items() if why},
        "config": config or {},
        "blobs": {name: hops[0].name for name, hops in links.items() if hops and hops[0].parent.name == "blobs"},
        "linked": sorted({str(hop.parent) for hops in links.values() for hop in hops if folder not in hop.parents}),
    }


def room(folder: Path) -> dict[str, Any]:
    """`folder` need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    disk = os.statvfs(nearest)
    return {"free": disk.f_bavail * disk.f_frsize, "blocker": "" if os.access(nearest, os.W_OK) else str(nearest)}


def examine(folder: Path, want: dict[str, Any], memo: Path, remember: bool, in_cache: bool = False) -> dict[str, Any]:
    """Reads the headers only when a file has changed since the last time."""
    only = all_parts(want["gguf"]) if (want["gguf"] or "").endswith(".gguf") else None
    if only and in_cache:
        only += choose_projector(list_files(folder, None), only[0])
    only = [want["file"]] if want.get("file") else only
    real = folder if in_cache else Path(os.path.realpath(folder))
    found = list_files(real, only and [*only, *(name + PARTIAL for name in only)])
    files = {name: stat for name, stat in found.items() if not name.endswith(PARTIAL)}
    stamp = [FORMAT, [[name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in files.items()]]
    memo /= f"weights-{hashlib.sha256(json.dumps([str(real), want]).encode()).hexdigest()[:32]}.json"
    verdict = read_json(memo) or {}
    if verdict.pop("stamp", None) != stamp:
        verdict = judge(real, list(files), want)
        if remember and files:
            with suppress(OSError):
                memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                memo.write_text(json.dumps({**verdict, "stamp": stamp}))
    return {
        **verdict,
        **room(folder),
        # Links that leave a folder are relative to where it really is.
        "folder": str(real if verdict["linked"] else folder),
        "files": {name: stat.st_size for name, stat in files.items()},
        "partial": sum(stat.st_size for name, stat in found.items() if name not in files),
    }


def read_line(path: Path) -> str:
    with suppress(OSError, ValueError, IndexError):
        return path.read_text().split()[0]
    return ""


def find(want: dict[str, Any], folders: list[str], repo: str | None, memo: Path, remember: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"folders": [examine(Path(folder), want, memo, remember) for folder in folders]}
    for copy in found["folders"]:
        copy["commit"] = read_line(Path(copy["folder"], ".cache/huggingface/download/config.json.metadata"))
    if repo:
        snapshots = sorted(Path(repo).glob("snapshots/*/"), key=lambda path: -path.lstat().st_mtime)
        blobs = list_files(Path(repo, "blobs"), None)
        found["repo"] = {
            **room(Path(repo, "blobs")),
            "folder": repo,
            "ref": read_line(Path(repo, "refs", want["revision"] or "main")),
            "snapshots": {path.name: examine(path, want, memo, remember, in_cache=True) for path in snapshots},
            "blobs": {name: stat.st_size for name, stat in blobs.items()},
        }
    return found


def main(models: list[dict[str, Any]], memo: str, remember: bool) -> list[dict[str, Any]]:
    return [find(**model, memo=Path(memo), remember=remember) for model in models]
