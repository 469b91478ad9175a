"""A real S3 server (SeaweedFS), a mock of one that breaks off, and a real Ray cluster, on loopback."""

import contextlib
import http.server
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SECRET = "notARealSecretButSecretAllTheSame"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def free_ports(count):
    """From below the range that the system gives to outgoing connections, and apart for each test process."""
    start = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
    found = []
    for port in random.SystemRandom().sample(range(start, start + 1000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            found.append(port)
        if len(found) == count:
            return found


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


def kill_family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def s3_environment(port, user="writer"):
    """With these, boto asks only loopback. With no credentials it would ask the clouds' metadata addresses."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


class S3:
    def __init__(self, folder):
        self.folder, self.ports = Path(folder), free_ports(8)
        self.port = self.ports[0]
        rights = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
            for name, actions in rights.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self.start()

    def start(self):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.peers=none", "-volume.minFreeSpace=0"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=40", "-filer.localSocket=filer.sock"]
        command += ["-s3.localSocket=s3.sock", *(f"-{n}={port}" for n, port in zip(names, self.ports, strict=True))]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_for(lambda: self.process.poll() is not None or listens(self.port))
        assert self.process.poll() is None, (self.folder / "log").read_text()
        wait_for(self._takes_a_file)

    def _takes_a_file(self):
        """For its first 15 s it holds large writes back."""
        with contextlib.suppress(OSError):
            if not self.files.exists("bucket"):
                self.files.mkdir("bucket")
            for number in range(3):
                self.files.pipe(f"bucket/ready{number}", os.urandom(300_000))
            return True

    @property
    def files(self):
        import s3fs

        url = f"http://127.0.0.1:{self.port}"
        return s3fs.S3FileSystem(key="writer", secret=SECRET, endpoint_url=url, use_listings_cache=False)

    def environment(self, user="writer", port=None):
        return s3_environment(port or self.port, user)

    def kill(self):
        kill_family(self.process)


class _BreakingHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._start(200, len(self.server.data))

    def do_GET(self):
        server, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        start = int(asked[1])
        end = min(int(asked[2]) + 1, len(server.data)) if asked[2] else len(server.data)
        self._start(206 if "Range" in self.headers else 200, end - start)
        if start <= server.weak_spot < end and server.breaks_left:
            server.breaks_left -= 1
            end = server.weak_spot
        with contextlib.suppress(OSError):
            self.wfile.write(server.data[start:end])

    def _start(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *_):
        pass


class BreakingS3(http.server.ThreadingHTTPServer):
    """Serves `data` under any name. While `breaks_left`, an answer that reaches the byte `weak_spot` ends there."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _BreakingHandler)
        self.data, self.weak_spot, self.breaks_left = b"", 0, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Tripwire:
    """Stands before a server, and calls `trip` once so many bytes have passed in either direction."""

    def __init__(self, port, limit, trip):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port, self._behind, self._left, self._trip = self._socket.getsockname()[1], port, limit, trip
        self.has_tripped = False
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while client := self._socket.accept()[0]:
                try:
                    server = socket.create_connection(("127.0.0.1", self._behind))
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(8192):
                self._left -= len(data)
                if self._left < 0 and not self.has_tripped:
                    self.has_tripped = True
                    self._trip()
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def close(self):
        self._socket.close()


class Cluster:
    """Each node has folders of its own. Where this user may mount, the `hidden` folder is not there for it."""

    HEAD = "127.0.0.2"  # Ray would replace 127.0.0.1 with the machine's own address.

    def __init__(self, folder, sockets, hidden, environment):
        self.folder, self._sockets, self._environment, self.nodes = folder, sockets, environment, {}
        self.port, self.client_port = free_ports(2)
        self.address, self.client_address = f"{self.HEAD}:{self.port}", f"ray://{self.HEAD}:{self.client_port}"
        hide = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', hidden]
        self._hide = hide if subprocess.run([*hide, "true"], capture_output=True).returncode == 0 else []
        self.hides = bool(self._hide)

    def add(self, name, *options, **environment):
        (home := self.folder / name).mkdir(parents=True)
        # Without this file, Ray asks the clouds' metadata addresses where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        head = ["--head", f"--port={self.port}", f"--ray-client-server-port={self.client_port}"]
        head += ["--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={self._sockets}"]
        command = [
            *self._hide,
            BIN / "ray",
            "start",
            "--block",
            f"--node-name={name}",
            f"--node-ip-address=127.0.0.{2 + len(self.nodes)}",
        ]
        command += ["--num-cpus=1", "--object-store-memory=80000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += [
            "--dashboard-agent-listen-port=0",
            *options,
            *([f"--address={self.address}"] if self.nodes else head),
        ]
        env = os.environ | {"HOME": home, "MODELKILN_CACHE_DIR": home / "cache", "MODELKILN_MIGRAPHX_DRIVER": ""}
        if not self.nodes:
            env["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # The manual starts the head so, and says why.
        env |= {"PYTHONUNBUFFERED": "1", **self.driver_environment(), **self._environment, **environment}
        with (log := home / "log").open("wb") as file:
            self.nodes[name] = node = subprocess.Popen(command, cwd=home, env=env, stdout=file, stderr=file)
        wait_for(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()

    @staticmethod
    def driver_environment():
        quick_to_notice = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": SECRET}
        return token | {"RAY_USAGE_STATS_ENABLED": "0", **quick_to_notice}

    def kill(self, name):
        kill_family(self.nodes[name])

    def close(self):
        for name in reversed(self.nodes):
            self.kill(name)
