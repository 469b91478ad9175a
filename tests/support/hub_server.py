"""A stand-in for the hub on loopback, speaking enough of its protocol for huggingface_hub."""

import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_notARealTokenButSecretAllTheSame"
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
PAGE_SIZE = 8


def pins(kiln):
    return json.loads((kiln.folder / "modelkiln.lock").read_text())["pins"]


@dataclass
class Trouble:
    """An answer that takes the place of the right one, where the request's method and path contain `request`."""

    request: str
    status: int | None
    """With None, the server says nothing until the client gives up."""
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    times: int = 100


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.gated = set()
        self.troubles = []
        self.is_down = False
        self.is_sibling = lambda name: True
        """This function chooses the files that a model's summary names. The paged listing has them all."""
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, repo, folder, branch="main"):
        paths = sorted(file for file in folder.rglob("*") if file.is_file())
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_page(self, files):
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        for name, data in files.items():
            entries.append({"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()})
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + PAGE_SIZE
        link = {"Link": f'<{self.server.url}{url.path}?cursor={end}>; rel="next"'} if end < len(entries) else {}
        self.send(200, json.dumps(entries[start:end]).encode(), **link)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.is_down:
            return None
        for trouble in hub.troubles:
            if trouble.times and all(word in f"{self.command} {path}" for word in trouble.request.split()):
                trouble.times -= 1
                if trouble.status is None:
                    return self.rfile.read()
                return self.send(trouble.status, trouble.body, **trouble.headers)
        owner, name, route, revision, *file = [*path.removeprefix("/api/models")[1:].split("/"), "", "", ""]
        repo, file = f"{owner}/{name}", "/".join(filter(None, file))
        if repo not in hub.revisions:
            return self.send(404, X_Error_Code="RepoNotFound")
        if revision not in hub.revisions[repo]:
            return self.send(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[repo][revision]
        if route == "tree":
            return self.send_page(files)
        if route == "revision":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items() if hub.is_sibling(name)]
            return self.send(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings or None}).encode())
        if repo in hub.gated:
            return self.send(403, X_Error_Code="GatedRepo", X_Error_Message=self.headers.get("Authorization"))
        if file not in files:
            return self.send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            hub.downloads.append(file)
        return self.send(200, files[file], X_Repo_Commit=commit, ETag=f'"{hashlib.sha256(files[file]).hexdigest()}"')

    do_HEAD = do_GET
