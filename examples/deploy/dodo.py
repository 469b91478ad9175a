"""Copies the UNet's engine to where a server reads it, whenever the engine has changed: doit deploy to=FOLDER"""

import shutil
from pathlib import Path

import doit

import modelkiln

DOIT_CONFIG = modelkiln.doit_config()


def task_modelkiln():
    # `to=…` is this file's own word. With `commands`, `doit plan deploy` and `doit watch deploy` work too.
    yield from modelkiln.tasks(ignore=["to"], commands=True)


def task_deploy():
    """copy the UNet's engine to a server's folder"""
    files = modelkiln.outputs("compile:unet_fp16", ignore=["to"])
    folder = Path(doit.get_var("to", "served"))

    def copy():
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, folder)

    # The engine is a target of compile:unet_fp16, so doit brings that up to date first.
    return {"actions": [copy], "file_dep": files, "targets": [folder / file.name for file in files]}
