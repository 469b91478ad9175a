"""Random runs of `bundle`, `clean` and `gc`, killed at random moments, never harm a user's files.

For a soak, set MODELKILN_SOAK to a number of operations and run this file with `-m slow -s`.
"""

import collections
import os
import random
import re
import shutil
import signal
from pathlib import Path

import pytest

from modelkiln import KilnError
from modelkiln.store.bundle_folders import STAGING
from support.kills import CHANGES, killed_at
from support.ownership import UserFiles, denoised
from support.workspace import BIN, manifest

PLACES = ["served", "artifacts/served", "artifacts/default/bundle"]
LOOKALIKES = [
    "notes.txt",
    "models/loras/ink.safetensors",
    "upscaler/model.onnx",
    "upscaler/weights.pb",
    "upscaler/config.pbtxt",
    "unet/weights.pb.bak",
    "unet/onnxruntime-cpu/mine.onnx",
    "bundle.json.log",
    ".partial-download/half",
    ".running-notes",
    ".served.old/notes.txt",
    ".served.partial/notes.txt",
]
# Some of the bundles need these.
CONTESTED = ["unet/model.onnx", "models/tuned/unet/weights.pb"]


class Machine:
    def __init__(self, project, pipeline, seed):
        self.project, self.random, self.mine = project, random.Random(seed), UserFiles()
        self.counts = collections.Counter()
        self.sources = [pipeline("ddpm", number) for number in range(2)]
        project.settings(
            f"backend = 'onnxruntime'\nruntime_weights = true\nsource = '{self.sources[0]}'\n"
            f"[models.tuned]\nsource = '{self.sources[1]}'\n"
        )
        self.results = {}
        for source in self.sources:
            project.run("bundle", f"source={source}", "out=../reference")
            self.results[source] = denoised(project.folder.parent / "reference")
        self.mine.folder(project.folder / "served", 0o700)
        # The result of the bundle in each place, or None where there is none that loads.
        self.held = {}
        for place in PLACES:
            project.run(*self.arguments("bundle", place))
            self.held[place] = self.results[self.sources[0]]

    def arguments(self, command, place):
        words = command.split()
        return words if place == PLACES[-1] else [*words, f"out={place}"]

    def result(self, place):
        try:
            return denoised(self.project.folder / place)
        except KilnError:
            return None

    def attempt(self, arguments, kill_in, latest):
        """Runs a command. Half of the runs are to be killed at one of their first changes to a folder."""
        moment = self.random.randint(1, latest)
        is_doomed = self.random.random() < 0.5
        self.project.program = killed_at(CHANGES, moment, kill_in) if is_doomed else [BIN / "modelkiln"]
        result = self.project.attempt(*arguments)
        self.counts[f"{arguments[0]} killed"] += result.code == -signal.SIGKILL
        return result

    def some_folder(self):
        """A bundle's folder, the folder beside it, or one of an artifact's."""
        places = [*PLACES, *PLACES, ".", "artifacts", "artifacts/default", "artifacts/default/unet_fp32"]
        folders = [self.project.folder / place for place in places]
        # `bundle` refuses a folder that only ever had the user's files.
        return self.random.choice([folder for folder in folders if folder.is_dir() and any(folder.iterdir())])

    def add_files(self):
        for name in self.random.sample(LOOKALIKES, 3):
            if not os.path.lexists(path := self.some_folder() / name):
                self.mine.file(path, self.random.choice([0o600, 0o444, 0o755]), self.random.randbytes(8))

    def add_a_folder_and_a_link(self):
        if not (folder := self.some_folder() / f"own-{self.random.randrange(10)}").exists():
            self.mine.folder(folder, self.random.choice([0o700, 0o555, 0o2775]))
            self.mine.link(folder.with_suffix(".link"), "unet")

    def back_up_an_engine(self):
        engines = self.project.artifact("unet_fp32") / "onnxruntime-cpu"
        if engines.is_dir() and not (backup := self.some_folder() / "onnxruntime-cpu.bak").exists():
            self.mine.tree(shutil.copytree(engines, backup))

    def take_a_bundles_name(self):
        place = self.random.choice(PLACES)
        path = self.project.folder / place / self.random.choice(CONTESTED)
        if self.held[place] and not path.exists():
            self.mine.file(path)

    def bundle(self):
        place, source = self.random.choice(PLACES), self.random.choice(self.sources)
        settings = self.random.choice([[], ["engines_only=true"], ["include=tuned"]])
        folder, old, new = self.project.folder / place, self.held[place], self.results[source]
        result = self.attempt([*self.arguments("bundle", place), f"source={source}", *settings], folder, 45)
        self.held[place] = self.result(place)
        if result.code == 0:
            assert self.held[place] == new
            assert self.strays(folder) == []
            return
        assert self.held[place] in (old, new)
        if result.code == -signal.SIGKILL:
            self.counts["kills with no manifest in place"] += not (folder / "bundle.json.manifest.json").exists()
        else:
            in_the_way = re.search(r"needs the place of (.+), and no record", result.err)
            assert in_the_way, result.err
            assert self.mine.harmed() == []
            self.mine.remove(Path(in_the_way[1]))
            self.counts["refusals"] += 1

    def strays(self, folder, has_bundle=True):
        """The files in a bundle's folder that are neither the bundle's nor the user's."""
        names = [".lock", ".modelkiln-bundle.json"]
        if has_bundle:
            names += ["bundle.json.manifest.json", *manifest(folder / "bundle.json")["outputs"]]
        expected = {*self.mine.known, *(folder / name for name in names)}
        return [path for path in folder.rglob("*") if path not in expected and (path.is_file() or path.name == STAGING)]

    def clean(self):
        place, command = self.random.choice(PLACES), self.random.choice(["clean bundle", "clean bundle", "clean"])
        folder, old = self.project.folder / place, self.held[place]
        result = self.attempt(self.arguments(command, place), folder, 12)
        self.held[place] = self.result(place)
        assert self.held[place] in (old, None)
        if result.code != -signal.SIGKILL:
            assert (result.code, self.strays(folder, has_bundle=False)) == (0, [])

    def gc(self):
        # With no `out` and with other settings, it knows nothing of two bundles and of the model `tuned`.
        settings = (self.project.folder / "modelkiln.toml").read_text()
        self.project.settings(settings.partition("[models.tuned]")[0])
        result = self.attempt(["gc", "--unnamed"], self.project.folder / "artifacts", 3)
        self.project.settings(settings)
        assert result.code in (0, -signal.SIGKILL), result.err

    def run(self, operations):
        weights = {self.add_files: 3, self.add_a_folder_and_a_link: 1, self.back_up_an_engine: 1}
        weights |= {self.take_a_bundles_name: 2, self.bundle: 10, self.clean: 3, self.gc: 2}
        for operation in [*weights, *self.random.choices(list(weights), list(weights.values()), k=operations)]:
            self.counts[operation.__name__] += 1
            operation()
            assert self.mine.harmed() == [], operation.__name__
            assert {place: self.result(place) for place in PLACES} == self.held, operation.__name__


@pytest.mark.slow
def test_every_file_of_the_users_stays_as_it_was(empty, pipeline):
    machine = Machine(empty, pipeline, int(os.environ.get("MODELKILN_SOAK_SEED", 0)))
    machine.run(int(os.environ.get("MODELKILN_SOAK", 70)))
    print(dict(machine.counts), len(machine.mine.known))
    for event in ("bundle killed", "clean killed", "gc killed", "kills with no manifest in place", "refusals"):
        assert machine.counts[event], event
