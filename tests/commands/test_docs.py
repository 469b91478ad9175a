"""The manual's commands run, its settings load, and its links lead somewhere."""

import re
import shlex
import shutil
import signal

import pytest
from PIL import Image

from support.cases import NOT_IN_CI
from support.manual import commands
from support.workspace import BIN, CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
SMALL = 'backend = "onnxruntime"\nheight = 64\nwidth = 64\n'
# The first page's commands are labels of measurements. Tests of their own run the others' examples.
NOT_RUN = ("performance.md", "extending.md", "serving.md", "walkthroughs.md")


@pytest.fixture(scope="session")
def manual(made_once, pipeline):
    """A project that has what the manual names, as miniatures."""

    def write(folder):
        for name in ("dodo.py", "pyproject.toml"):
            shutil.copy(CHECKOUT / name, folder)
        shutil.copytree(pipeline("sd2"), folder / "my-model")
        shutil.copytree(pipeline("sd1") / "image_encoder", folder / "h94/IP-Adapter/sdxl_models/image_encoder")
        Image.new("RGB", (64, 64)).save(folder / "edges.png")
        (folder / "modelkiln.toml").write_text(
            f"{SMALL}source = 'my-model'\n[models.anime]\nsource = '{pipeline('sd1')}'\n"
            f"controlnet = '{pipeline('sd1') / 'controlnet'}'\n"
        )

    return made_once("manual", write)


@pytest.mark.slow
@pytest.mark.backend("migraphx")
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=NOT_IN_CI * (page.name in ("using.md", "team.md")))
        for page in PAGES
        if commands(page) and page.name not in NOT_RUN
    ],
)
def test_the_commands_run(empty, manual, pipeline, any_pipeline, observed_family, page):
    shutil.copytree(manual, empty.folder, dirs_exist_ok=True)
    settings = (file := empty.folder / "modelkiln.toml").read_text()
    if page.name == "tokenizers.md":
        settings = f"source = '{pipeline('sdxl')}'"
    if page.name == "any-pipeline.md":
        settings = f"source = '{any_pipeline('chroma')}'\nheight = 32\nwidth = 48\nsequence_length = 48\n"
    if page.name == "observed-families.md":
        settings = (
            f"source = '{observed_family('ltx2_5')}'\nbackend = 'onnxruntime'\nheight = 32\nwidth = 32\nframes = 9\n"
        )
    if page.name == "using.md":
        settings += f"[models.wan]\nsource = '{pipeline('wan')}'\n"
    if page.name == "quantization.md":
        (empty.folder / "few.toml").write_text("prompts = 'the'\nsteps = 1\nheight = 64\nwidth = 64\n")
        file.write_text(settings := f"{SMALL}source = 'my-model'\ncalibration_prompts = 'few.toml'\n[models.anime]\n")
        empty.run("calibrate:unet")
    if page.name == "team.md":
        settings = f"source = '{pipeline('sd2')}'\nheight = 64\nwidth = 64\ncache = 'shared'\n"
    # test_ddpm.py runs the command that needs the hub, and .ci/floors the self-test.
    for command in (each for each in commands(page) if not re.search("source=google/|--self-test", each)):
        program, *arguments = shlex.split(command)
        empty.program = [BIN / program]
        file.unlink() if "init" in arguments else file.write_text(settings)
        if "watch" in arguments:
            process = empty.start(*arguments)
            assert any("Up to date" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            assert empty.finish(process).code == 130
        else:
            result = empty.attempt(*arguments)
            assert result.code in ((0, 1) if {"info", "--check"} & {*arguments} else (0,)), (command, result)
