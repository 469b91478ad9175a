"""A video family and a backend that the package knows nothing of. MODELKILN_PLUGINS=video_plugin adds both."""

from modelkiln.backends.onnxruntime.backend import OnnxRuntime
from modelkiln.models.call import Call
from modelkiln.models.dims import BATCH, HEIGHT, WIDTH, Axis, Input, Limit, Signature, pixel_step
from modelkiln.models.networks import t5
from modelkiln.models.spec import Architecture, Component, Family, Network
from modelkiln.util import values

FRAMES = Axis("frames", "f")
TEMPORAL = Architecture("TransformerTemporalModel", "diffusers.models.transformers.transformer_temporal")


def signature(config, model):
    frames = ((FRAMES - 1) // 4 + 1).named("latent_frames")
    video = Input("video", (BATCH, frames, config["in_channels"], HEIGHT // 8, WIDTH // 8))
    return Signature((video,), ("moved",), pixel_step(8) | {"frames": Limit(step=4, offset=1)})


def animate(module, video, motion):
    frames = video.flatten(0, 1)
    moved = module(frames, num_frames=video.shape[1]).sample
    return [(moved + motion * module.motion_adapter(frames, num_frames=video.shape[1]).sample).reshape(video.shape)]


ANIMATOR = Network(
    "animator",
    TEMPORAL,
    signature,
    Call(animate),
    options=(values.Setting("motion", values.number, 1.0),),
    attached={"motion_adapter": TEMPORAL},
)
FAMILY = Family(
    name="Tiny video",
    pipelines=("TinyVideoPipeline",),
    components=(
        Component("text_encoder_3", "text_encoder_3", (t5.TEXT,)),
        Component("animator", "animator", (ANIMATOR,), needs=("motion_adapter",)),
    ),
    sizes=lambda model: {"height": 32, "width": 48, "frames": 9, "sequence_length": 16},
    axes=(FRAMES,),
)


class Labelled(OnnxRuntime):
    """ONNX Runtime's engine for given sizes, with a label in its metadata."""

    name = "labelled"
    sized = True
    targets = "none"
    options = (values.Setting("label", values.text, "plain"),)

    def compile(self, job):
        import onnx

        super().compile(job)
        model = onnx.load(job.engine, load_external_data=False)
        model.metadata_props.add(key="label", value=job.options["label"])
        job.engine.write_bytes(model.SerializeToString())


BACKEND = Labelled()
