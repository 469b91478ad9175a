"""Measures the memory that decoding a video takes, with Wan's VAE at real size: video_memory.py SCRATCH_FOLDER."""

import shutil
import sys

import checkpoints
from measure import measure, report
from scale import scratch_folder, sized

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

if __name__ == "__main__":
    project = scratch_folder(sys.argv[1]) / "video-memory"
    project.mkdir()
    checkpoints.seeded_part("wan21-t2v-1.3b/vae", project / "vae")
    # The first run builds the engine.
    _, short, long = (
        measure([sys.executable, "-c", _DECODE, SIDE, frames], project, sync=False) for frames in (1, *LENGTHS)
    )
    report(f"{LENGTHS[1]} frames of {SIDE}×{SIDE}", long, (f"{LENGTHS[0]} frames", short))
    shutil.rmtree(project)
