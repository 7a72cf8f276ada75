"""A stand-in for the Hugging Face hub that serves the folders ROOT/OWNER/NAME: `python hub.py ROOT HOST PORT`.

A repository's commit follows from its files. Those of the owner `gated` need the token `TOKEN`.
It is a Docker registry too: every name means the image whose `docker save` archive is unpacked in ROOT/image.
"""

import hashlib
import json
import re
import shutil
import sys
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_lab_token"
LARGE = (".safetensors", ".gguf", ".bin")


@cache
def _blob(path, _changed):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256" if path.suffix in LARGE else "sha1").hexdigest()


def blobs(folder):
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    named = {str(path.relative_to(folder)): path for path in files}
    return {name: _blob(path, path.stat().st_mtime_ns) for name, path in named.items() if not name.startswith(".")}


def commit(folder):
    return hashlib.sha1(json.dumps(blobs(folder)).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    # Docker tries TLS first, and goes on without only if the refusal has a status line.
    default_request_version = "HTTP/1.0"

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        match = match or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision, name = match.groups() if match else ("", None, "")
        folder = self.server.root / repo
        if path.startswith("/v2/"):
            self.send_image(path.rpartition("/")[2])
        elif not repo or not folder.is_dir():
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", commit(folder)):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            self.answer(200, {}, json.dumps(self.describe(repo, folder)).encode())
        elif repo.startswith("gated/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif name not in blobs(folder):
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.send_file(folder, name)

    do_HEAD = do_GET

    def describe(self, repo, folder):
        siblings = []
        for name, blob in blobs(folder).items():
            size = (folder / name).stat().st_size
            large = {"lfs": {"sha256": blob, "size": size, "pointerSize": 134}} if name.endswith(LARGE) else {}
            siblings.append({"rfilename": name, "size": size, "blobId": blob[:40], **large})
        return {"id": repo, "sha": commit(folder), "siblings": siblings}

    def send_file(self, folder, name):
        headers = {"X-Repo-Commit": commit(folder), "ETag": f'"{blobs(folder)[name]}"'}
        self.answer(200, headers | {"Content-Length": (folder / name).stat().st_size})
        if self.command == "GET":
            with (folder / name).open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def send_image(self, reference):
        folder, kind = self.server.root / "image", "application/vnd.docker"
        [saved] = json.loads((folder / "manifest.json").read_text())
        bodies = {}

        def part(body, media_type):
            bodies[digest := f"sha256:{hashlib.sha256(body).hexdigest()}"] = body
            return {"mediaType": f"{kind}.{media_type}", "size": len(body), "digest": digest}

        config = part((folder / saved["Config"]).read_bytes(), "container.image.v1+json")
        layers = [part((folder / name).read_bytes(), "image.rootfs.diff.tar.gzip") for name in saved["Layers"]]
        media_type = f"{kind}.distribution.manifest.v2+json"
        manifest = {"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers}
        # Like the engines' own, it is one of several builds, and a node pulls only its own.
        own = json.loads(bodies[config["digest"]])["architecture"]
        builds = [
            part(json.dumps(manifest | extra).encode(), "distribution.manifest.v2+json")
            | {"platform": {"os": "linux", "architecture": architecture}}
            for architecture, extra in (("s390x", {"layers": []}), (own, {}))
        ]
        listing = {"schemaVersion": 2, "mediaType": f"{kind}.distribution.manifest.list.v2+json", "manifests": builds}
        index = part(json.dumps(listing).encode(), "distribution.manifest.list.v2+json")
        wanted = next((one for one in (*builds, config, *layers) if one["digest"] == reference), index)
        headers = {"Content-Type": wanted["mediaType"], "Docker-Content-Digest": wanted["digest"]}
        self.answer(200, headers, bodies[wanted["digest"]])

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def server(root, host="127.0.0.1", port=0):
    hub = ThreadingHTTPServer((host, port), Handler)
    hub.root, hub.requests, hub.url = Path(root), [], f"http://{host}:{hub.server_port}"
    return hub


if __name__ == "__main__":
    hub = server(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    print(hub.url, flush=True)
    hub.serve_forever()
