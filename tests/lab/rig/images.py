"""The engines' images, as an archive for `docker load`.

An image holds bash, coreutils and Python. Its engine, which is gigabytes, is named by LAB_ENGINE and laid over it
by the nodes' container runtime (files/node/usr/lib/lab/edit_bundle.py).
"""

import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

from . import engines, rootfs
from .cache import call, digest
from .shell import SYSTEM_PATH

FAST = Path(__file__).parent / "files/fast/vllm"


def _environments():
    def env(folder, variables):
        return {"PATH": f"{folder}/bin:{SYSTEM_PATH}", "LAB_ENGINE": str(folder), **variables}

    vllm, llamacpp = env(engines.vllm(), engines.VLLM_ENV), env(engines.llamacpp(), engines.LLAMACPP_ENV)
    return {
        "lab/vllm": vllm,
        "lab/vllm-no-ray": {**vllm, "LAB_HIDE": "bin/ray lib/*/site-packages/ray lib/*/site-packages/ray-*"},
        "lab/sglang": env(engines.sglang(), engines.SGLANG_ENV),
        "lab/llamacpp": llamacpp,
        "lab/fast": llamacpp,
    }


def version():
    return digest(
        _environments(), str(rootfs.image_root()), [str(layer) for layer in rootfs.node_layers()], FAST.read_text()
    )


def _tar(files, mode=0o644):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), mode
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def write_archive(path):
    """Write every image into one archive."""
    call("tar", "-C", rootfs.image_root(), "-cf", path, ".")
    files, manifest = {"base.tar": path.read_bytes()}, []
    for name, env in _environments().items():
        own = {"etc/lab-image": name.encode()} | ({"usr/local/bin/vllm": FAST.read_bytes()} if "fast" in name else {})
        layers = ["base.tar", f"{name.replace('/', '-')}.tar"]
        files[layers[1]] = _tar(own, 0o755)
        hashes = [f"sha256:{hashlib.sha256(files[layer]).hexdigest()}" for layer in layers]
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "created": "2026-01-01T00:00:00Z",
            "config": {"Env": [f"{key}={value}" for key, value in env.items()], "Cmd": ["bash"]},
            "rootfs": {"type": "layers", "diff_ids": hashes},
        }
        encoded = json.dumps(config).encode()
        image_id = hashlib.sha256(encoded).hexdigest()
        files[f"{image_id}.json"] = encoded
        manifest.append({"Config": f"{image_id}.json", "RepoTags": [f"{name}:latest"], "Layers": layers})
    path.write_bytes(_tar({**files, "manifest.json": json.dumps(manifest).encode()}))
