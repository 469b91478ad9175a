"""Puts a user's own files among modelkiln's, and finds out whether they are still the same."""

import json
import os
import stat

import numpy as np

import modelkiln
from modelkiln.runtime.bundles import Bundle, Choice


def run_on_noise(engine):
    """What the engine of a miniature DDPM computes, which tells whose weights it has."""
    inputs = {"sample": np.random.default_rng(0).standard_normal((1, 3, 8, 8)), "timestep": np.array([500])}
    cast = {name: values.astype(engine.inputs[name].dtype) for name, values in inputs.items()}
    return engine(**cast)["out_sample"].tobytes()


def denoised(bundle):
    return run_on_noise(modelkiln.load("unet", bundle=bundle))


def identity(path):
    """All that must stay the same about a file, a link or a folder. A copy put in its place has another inode."""
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino, status.st_mode
    content = path.readlink() if path.is_symlink() else path.read_bytes()
    return status.st_ino, status.st_mode, status.st_mtime_ns, content


class UserFiles:
    def __init__(self):
        self.known = {}

    def keep(self, path):
        self.known[path] = identity(path)
        return path

    def folder(self, path, mode=0o755):
        if not path.parent.exists():
            self.folder(path.parent)
        path.mkdir()
        path.chmod(mode)
        return self.keep(path)

    def file(self, path, mode=0o640, content=b"mine"):
        if not path.parent.exists():
            self.folder(path.parent)
        path.write_bytes(content)
        path.chmod(mode)
        return self.keep(path)

    def link(self, path, target):
        if not path.parent.exists():
            self.folder(path.parent)
        path.symlink_to(target)
        return self.keep(path)

    def tree(self, folder):
        for path in (folder, *folder.rglob("*")):
            self.keep(path)

    def remove(self, path):
        del self.known[path]
        path.unlink()

    def harmed(self):
        return [path for path, before in self.known.items() if not os.path.lexists(path) or identity(path) != before]


def _all_that_is_read(folder):
    """Reads a bundle as `load` and `pipeline` do, and returns the files' names and the configs that they get."""
    bundle, names = Bundle(folder), []
    configs = [bundle.json(name) for name in ("model_index.json", "scheduler/scheduler_config.json")]
    for component in bundle.components:
        if bundle.components[component]["is_tokenizer"]:
            names += bundle.files_in(component)
        else:
            configs.append(bundle.json(f"{component}/config.json"))
            names += bundle.needed_by(component, bundle.chosen(component, Choice()))
    with bundle.checked(names):
        return names, configs


def assert_every_flipped_bit_shows(folder, names_only):
    """Flips each bit of a bundle's manifest, or one bit of each character of its files' names."""
    path = folder / "bundle.json.manifest.json"
    sound, expected, refused = path.read_bytes(), _all_that_is_read(folder), 0
    flips = [(position, bit) for position in range(len(sound)) for bit in range(8)]
    if names_only:
        starts = {name: sound.rindex(f'"{name}"'.encode()) + 1 for name in json.loads(sound)["outputs"]}
        flips = [(start + offset, 0) for name, start in starts.items() for offset in range(len(name))]
    for position, bit in flips:
        damaged = bytearray(sound)
        damaged[position] ^= 1 << bit
        path.write_bytes(damaged)
        try:
            assert _all_that_is_read(folder) == expected, damaged[max(position - 40, 0) : position + 40]
        except modelkiln.KilnError:
            refused += 1
    path.write_bytes(sound)
    assert refused > len(flips) / 2
