"""A stand-in for the hub on loopback, speaking enough of its protocol for huggingface_hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.gated = set()
        self.troubles = []
        """It answers the next listings with these statuses."""
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repo, folder, branch="main"):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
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

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.troubles and path.startswith("/api/models/"):
            return self.send(hub.troubles.pop(0), Retry_After=0)
        owner, name, _, revision, *file = [*path.removeprefix("/api/models")[1:].split("/"), "", "", ""]
        repo, file = f"{owner}/{name}", "/".join(filter(None, file))
        if repo not in hub.revisions:
            return self.send(404, X_Error_Code="RepoNotFound")
        if revision not in hub.revisions[repo]:
            return self.send(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[repo][revision]
        if path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.send(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if repo in hub.gated:
            return self.send(403, X_Error_Code="GatedRepo", X_Error_Message=self.headers.get("Authorization"))
        if self.command == "GET":
            hub.downloads.append(file)
        return self.send(200, files[file], X_Repo_Commit=commit, ETag=f'"{hashlib.sha256(files[file]).hexdigest()}"')

    do_HEAD = do_GET
