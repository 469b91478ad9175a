"""Random edits, damage and kills never make a build differ from a clean one.

For a soak, set MODELKILN_SOAK to a number of operations and run this file with `-m slow -s`.
"""

import collections
import os
import random
import shutil
import signal
import time

import psutil
import pytest

from modelkiln.store import digests
from support import miniatures
from support.processes import leftovers, living
from support.servers import wait_for
from support.workspace import DAMAGE, ENGINE, TASK, Workspace, manifest, new_cache, set_value

PORTABLE = ["model.onnx", "model.opt.onnx", "layout.json", "weights.pb"]
WEIGHTLESS = ENGINE.replace(".onnx", "_rw.onnx")
OUTPUTS = [*PORTABLE, ENGINE, ENGINE + ".data", WEIGHTLESS, WEIGHTLESS + ".data"]
# The last two change the layout of weights.pb.
SETTINGS = ["", "opset = 19", 'keep_fp32 = ["conv_in"]', RUNTIME_WEIGHTS := "runtime_weights = true"]
# The second has fewer tensors, and the third the same ones in another graph.
ARCHITECTURES = [{}, {"mid_block_type": None}, {"flip_sin_to_cos": None}]
VALUES = [0.125, 0.25, 0.5, 1.0]


def contents(workspace):
    files = {name: workspace.artifact("unet_fp16") / name for name in OUTPUTS}
    return {name: digests.read_whole(file) for name, file in files.items() if file.exists()}


class Machine:
    """With a shared cache, only what an engine needs is sure to be there after a build. The cache is damaged too."""

    def __init__(self, kiln, scratch, seed, is_shared):
        self.arguments = [TASK, *[f"cache={kiln.folder / 'artifacts' / 'shared'}"] * is_shared]
        self.is_shared = is_shared
        self.kiln, self.scratch, self.random = kiln, scratch, random.Random(seed)
        self.counts = collections.Counter()
        self.clean_builds = {}
        self.layout_of = {}
        self.history = []
        kiln.env["MODELKILN_CACHE_DIR"] = new_cache(scratch / "cache")
        self.value, self.setting, self.architecture = VALUES[0], SETTINGS[0], 0
        set_value(kiln.unet, "conv_in.bias", self.value)
        self.build()

    @property
    def engine(self):
        return WEIGHTLESS if self.setting == RUNTIME_WEIGHTS else ENGINE

    @property
    def promised(self):
        needed = PORTABLE[2:] * (self.setting == RUNTIME_WEIGHTS) if self.is_shared else PORTABLE
        return [*needed, self.engine, self.engine + ".data"]

    def engine_key(self, workspace):
        return manifest(workspace.artifact("unet_fp16") / self.engine)["key"]

    def clean_build(self):
        """In another folder, with a cache that no kill has touched."""
        state = (self.value, self.setting, self.architecture)
        if state not in self.clean_builds:
            clean = Workspace(self.scratch / f"clean-{len(self.clean_builds)}")
            shutil.copytree(self.kiln.folder, clean.folder, ignore=shutil.ignore_patterns("artifacts"))
            clean.run(TASK)
            self.clean_builds[state] = files, _ = contents(clean), self.engine_key(clean)
            self.layout_of |= {files[name]: files["layout.json"] for name in PORTABLE}
        return self.clean_builds[state]

    def edit(self):
        backup = self.scratch / f"backup-{self.value}-{self.architecture}"
        shutil.copytree(self.kiln.unet.parent, backup, dirs_exist_ok=True)
        self.history.append((self.value, self.architecture, backup))
        before = self.kiln.unet.stat()
        self.value = self.random.choice([value for value in VALUES if value != self.value])
        set_value(self.kiln.unet, "conv_in.bias", self.value)
        if self.random.random() < 0.5:
            os.utime(self.kiln.unet, ns=(before.st_atime_ns, before.st_mtime_ns))

    def restore(self, earlier):
        self.value, self.architecture, backup = earlier
        shutil.copytree(backup, self.kiln.unet.parent, dirs_exist_ok=True)

    def revert(self):
        if self.history:
            self.restore(self.random.choice(self.history))

    def switch_architecture(self):
        self.architecture = self.random.choice([n for n in range(len(ARCHITECTURES)) if n != self.architecture])
        miniatures.write_part(self.kiln.unet.parent, miniatures.SD2_UNET | ARCHITECTURES[self.architecture])
        set_value(self.kiln.unet, "conv_in.bias", self.value)

    def touch(self):
        os.utime(self.random.choice(sorted(self.kiln.folder.rglob("*.*"))))

    def damage(self):
        files = sorted((self.kiln.folder / "artifacts").rglob("*")) + sorted(
            (self.scratch / "cache").rglob("model.opt.*")
        )
        files = [file for file in files if file.is_file() and file.stat().st_size > 100]
        DAMAGE[self.random.choice(list(DAMAGE))](self.random.choice(files))

    def change_a_setting(self, setting=None):
        self.setting = self.random.choice(SETTINGS) if setting is None else setting
        self.kiln.settings(f'source = "model"\nbackend = "onnxruntime"\n{self.setting}\n')

    def take_weights_at_run_time(self):
        self.change_a_setting(RUNTIME_WEIGHTS)
        self.build()

    def kill(self):
        self.random.choice([self.edit, self.edit, self.change_a_setting, self.switch_architecture])()
        old, (new, _) = contents(self.kiln), self.clean_build()
        process = self.kiln.start(*self.arguments)
        # Counting lines spreads the kills over the steps, whatever the machine's speed.
        for _ in range(self.random.randint(1, 4 if self.is_shared else 7)):
            process.stdout.readline()
        time.sleep(self.random.choice([0.003, 0.03, 0.3, 1]) * self.random.random())
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        self.counts["kills that landed"] += self.kiln.finish(process).code != 0
        wait_for(lambda: not living(family))

        now = contents(self.kiln)
        assert [name for name in now if now[name] not in (old.get(name), new.get(name))] == []
        graphs_and_weights = [now.get(name) for name in ("model.onnx", "model.opt.onnx", "weights.pb")]
        assert len({self.layout_of[each] for each in graphs_and_weights if each in self.layout_of}) <= 1

    def build(self):
        self.counts["hits"] += "restored" in self.kiln.run(*self.arguments).out
        built, (clean, key) = contents(self.kiln), self.clean_build()
        assert [built[name] for name in self.promised] == [clean[name] for name in self.promised]
        assert self.engine_key(self.kiln) == key
        self.counts["builds with runtime weights"] += self.setting == RUNTIME_WEIGHTS
        assert leftovers(self.kiln) == []
        assert self.kiln.run(*self.arguments).ran == []

    def go_back(self):
        """To weights that have just been built, so that a cache must have them."""
        self.change_a_setting("")
        for _ in range(2):
            self.edit()
            self.build()
        self.restore(self.history[-1])
        self.build()

    def run(self, operations):
        weights = {self.edit: 2, self.revert: 2, self.touch: 2, self.damage: 3, self.change_a_setting: 1}
        weights |= {self.switch_architecture: 1, self.kill: 6, self.build: 4}
        chosen = self.random.choices(list(weights), list(weights.values()), k=operations)
        chosen[operations // 2 : operations // 2] = [self.take_weights_at_run_time]
        for operation in [*chosen, self.build, self.go_back]:
            self.counts[operation.__name__] += 1
            operation()


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_shared", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["alone", "with a shared cache"]
)
def test_every_build_equals_a_clean_build(kiln, tmp_path, is_shared):
    machine = Machine(kiln, tmp_path, int(os.environ.get("MODELKILN_SOAK_SEED", 0)), is_shared)
    machine.run(int(os.environ.get("MODELKILN_SOAK", 45)))
    print(dict(machine.counts))
    assert machine.counts["kills that landed"] >= machine.counts["kill"] / (8 if is_shared else 2)
    assert machine.counts["builds with runtime weights"] > 1
    assert bool(machine.counts["hits"]) == is_shared
