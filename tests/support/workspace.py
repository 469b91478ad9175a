"""Running the real command in a folder, and reading what it did."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file, save_file

from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from support import forks

BIN = Path(sys.executable).parent
CHAIN = ["checkpoint:unet", "trace:unet_fp16", "export:unet_fp16", "optimize:unet_fp16", "compile:unet_fp16"]
NEW_WEIGHTS = ["checkpoint:unet", "export:unet_fp16", "compile:unet_fp16"]
TASK = "compile:unet_fp16"
ENGINE = "onnxruntime-cpu/model_fp16.onnx"
CHECKOUT = Path(__file__).parents[2]
SMALL_MXR = ["backend=migraphx", "target=ref", "height=64", "width=64"]
EXAMPLES = CHECKOUT / "examples"
_PLAIN_PROGRAMS = ([BIN / "modelkiln"], [BIN / "doit"], [sys.executable, "-m", "modelkiln"])


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def ran(self):
        return re.findall(r"^\.  (.+)$", self.out, re.MULTILINE)


class Workspace:
    """A project's folder. A command that is only waited for has its workers forked, and `start` gives real ones."""

    fork_environment = None
    """The fixture `fork_servers` sets this. With None, all of a workspace's workers are new processes."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {}
        self.program = [BIN / "modelkiln"]

    def settings(self, text):
        (self.folder / "modelkiln.toml").write_text(text, encoding="utf-8")

    def start(self, *arguments, cwd=None, more_env=None, **options):
        env = os.environ | {name: str(value) for name, value in self.env.items()} | (more_env or {})
        env["PYTHONPATH"] = forks.with_site(env.get("PYTHONPATH", ""))
        return subprocess.Popen(
            [*self.program, *arguments],
            cwd=cwd or self.folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    @staticmethod
    def finish(process):
        out, err = process.communicate(timeout=600)
        assert "Traceback" not in out + err, out + err
        return Result(process.returncode, out, err)

    def attempt(self, *arguments, **options):
        # Any other program, and any option of Popen's, is there to kill or limit the command and its workers.
        is_plain = self.program in _PLAIN_PROGRAMS and options.keys() <= {"cwd"}
        return self.finish(self.start(*arguments, more_env=self.fork_environment if is_plain else None, **options))

    def run(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.code == 0, result.out + result.err
        return result

    def refusal(self, *arguments, **options):
        """The one message of a command that must fail."""
        result = self.attempt(*arguments, **options)
        assert result.code != 0, result.out
        assert result.err.count("ERROR") == 1, result.err
        return result.err

    def listing(self, *arguments):
        return {row["task"]: row for row in json.loads(self.attempt("list", "--json", *arguments).out)}

    def states(self, *arguments):
        return {task: row["state"] for task, row in self.listing(*arguments).items()}

    def artifact(self, name, model="default"):
        return self.folder / "artifacts" / model / name

    def pretend_version(self, distribution, version):
        """Puts other metadata in front of an installed library's own."""
        site = self.folder.parent / f"{self.folder.name}-site"
        info = site / f"{distribution.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        self.env["PYTHONPATH"] = site


def new_cache(folder):
    """A user cache with no graph in it. It has the libraries' answers, each of which takes seconds to get."""
    shutil.copytree(Path(os.environ["MODELKILN_CACHE_DIR"], "v1", "answers"), folder / "v1" / "answers")
    return folder


def edit_tensors(file, change):
    tensors = load_file(file)
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def write_sparse(file, shapes, metadata=None):
    """A safetensors file with these names and shapes, and holes for data."""
    header, end = {"__metadata__": metadata or {}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)
    return file


def set_value(file, name, value):
    def change(tensors):
        tensors[name].flat[0] = value

    edit_tensors(file, change)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def manifest(output):
    return json.loads(Path(f"{output}.manifest.json").read_text())


def flip_last_byte(file):
    before, data = file.stat(), bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {"truncated": lambda file: os.truncate(file, 100), "edited": flip_last_byte, "deleted": Path.unlink}


def files(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def opened(folder, **settings):
    return Plan(load_project(folder, {key: str(value) for key, value in settings.items()})).models["default"].open()
