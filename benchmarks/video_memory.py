"""Measures the memory that decoding a video takes, with VAEs at real size: video_memory.py SCRATCH_FOLDER."""

import shutil
import sys
from pathlib import Path

import checkpoints
from measure import measure, report
from observed_configs import MODELS
from project import toml_of
from scale import scratch_folder, sized
from support import observed_families
from support.any_pipelines import seeded

SIDE = sized(96, 32)
LENGTHS = sized((9, 81), (5, 9))
_DECODE = """
import json, pathlib, sys, torch, modelkiln
from modelkiln.models import find_network
from modelkiln.runtime.assembly import Built, Member
from modelkiln.runtime.calling import Caller
side, frames = map(int, sys.argv[1:])
engine = modelkiln.load("vae_decoder_fp32", vae="vae", backend="onnxruntime")
network = find_network("wan_vae_decoder")
vae = network.architecture.without_weights(json.loads(pathlib.Path("vae/config.json").read_bytes()))
member = Member(network.name, "vae", {}, {}, {}, Built([], None, [], {}))
network.stand_in(vae, Caller(engine, member, {}))
latents = torch.randn(1, vae.config.z_dim, frames // 4 + 1, side // 8, side // 8)
assert vae.decode(latents).sample.shape[2] == frames
"""

LTX2_LENGTHS = sized((249, 993), (9, 17))
_DECODE_LTX2 = """
import sys, torch, modelkiln
side, frames = map(int, sys.argv[1:])
vae = modelkiln.pipeline().vae
latents = torch.randn(1, vae.config.latent_channels, frames // 8 + 1, *[side // vae.spatial_compression_ratio] * 2)
assert vae.decode(latents).sample.shape[2] == frames
"""


def _write_ltx2(project: Path) -> None:
    """Puts the real VAE, with as few latent channels as it has, into a miniature pipeline."""
    model = observed_families.write(project / "model", "ltx2_5")
    seeded(MODELS["LTX-2.3"].parts["vae"] | {"latent_channels": 4}).save_pretrained(model / "vae")
    frames = [LTX2_LENGTHS[0], *LTX2_LENGTHS]
    settings = observed_families.settings("ltx2_5", source="model", height=SIDE, width=SIDE, frames=frames)
    (project / "modelkiln.toml").write_text(toml_of(settings), encoding="utf-8")


def _compare(name: str, script: str, lengths: tuple[int, int], project: Path) -> None:
    # The first run builds the engines.
    _, short, long = (
        measure([sys.executable, "-c", script, SIDE, frames], project, sync=False) for frames in (lengths[0], *lengths)
    )
    report(f"{name}, {lengths[1]} frames of {SIDE}×{SIDE}", long, (f"{lengths[0]} frames", short))


if __name__ == "__main__":
    project = scratch_folder(sys.argv[1]) / "video-memory"
    project.mkdir()
    checkpoints.seeded_part("wan21-t2v-1.3b/vae", project / "vae")
    _compare("Wan", _DECODE, LENGTHS, project)
    _write_ltx2(project)
    _compare("LTX-2", _DECODE_LTX2, LTX2_LENGTHS, project)
    shutil.rmtree(project)
