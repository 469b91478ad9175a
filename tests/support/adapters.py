"""Writes LoRA files as their trainers do, and checks weights against the libraries' own merging."""

import diffusers
import numpy as np
import onnx_ir as ir
import torch

import modelkiln
from support import originals

PIPELINES = {"sd1": diffusers.StableDiffusionPipeline, "sdxl": diffusers.StableDiffusionXLPipeline}
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
DOWN, UP = torch.ones(2, 4, 3, 3), torch.ones(16, 2, 1, 1)


def pairs(model, wanted=lambda name: True, seed=0):
    """Each layer's name, down and up, at ranks that vary."""
    random = torch.Generator().manual_seed(seed)
    for index, (name, layer) in enumerate(model.named_modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and wanted(name):
            rank, (rows, *rest) = 2 + index % 2, layer.weight.shape
            up = torch.randn(rows, rank, *[1] * (len(rest) - 1), generator=random)
            yield name, torch.randn(rank, *rest, generator=random) / 8, up / 8


def kohya(prefix, layers, rename=lambda name: name):
    tensors = {}
    for name, down, up in layers:
        key = prefix + rename(name).replace(".", "_")
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1.5)}
    return tensors


def spelt(pattern, layers, roles=("A", "B")):
    return {pattern.format(name, role): each for name, *both in layers for role, each in zip(roles, both, strict=True)}


def load_pipeline(name, folder):
    absent = {"safety_checker": None, "image_encoder": None} if name == "sd1" else {}
    return PIPELINES[name].from_pretrained(folder, feature_extractor=None, dtype=torch.float32, **absent)


def assert_merged(step, fused, before):
    expected = fused.state_dict()
    stored = {v.name: v.const_value.numpy() for v in ir.load(step.folder / "model.onnx").graph.initializers.values()}
    changed = [name for name in expected if not torch.equal(expected[name], before[name])]
    assert changed
    for name in expected:
        np.testing.assert_allclose(stored[name], expected[name], rtol=0, atol=1e-6 * (name in changed), err_msg=name)


def assert_difference_gives_the_export(build, folder, artifact, source, loras):
    """Bundles a LoRA as a customer, and compares the weights that a server binds with those of an export."""
    part = artifact.rpartition("_")[0]
    (folder / "modelkiln.toml").write_text(
        f"{part} = '{source / part}'\nbackend = 'onnxruntime'\nprecision = 'fp32'\nruntime_weights = true\n"
        f"[models.customer]\nloras = '{loras}'\n"
    )
    bundle = build("bundle", include="customer").folder
    assert list(bundle.glob("models/customer/*/difference.safetensors"))
    bound, exported = modelkiln.load(f"customer/{part}", bundle=bundle).bound, build(f"export:customer/{artifact}")
    data = exported.outputs[0].read_bytes()
    for slot in bound.file.slots:
        expected = np.frombuffer(data, np.float32, slot.length // 4, slot.offset)
        np.testing.assert_allclose(np.ravel(bound.read(slot.name)), expected, rtol=0, atol=1e-6, err_msg=slot.name)


def in_blocks(name):
    return "attentions" in name or "resnets" in name


def sdxl_can_load(name):
    # diffusers drops the upsampler of a block with no attention, which the real SDXL does not have.
    return "_block" in name and not name.startswith("up_blocks.0.upsamplers")


LORAS = {
    "kohya": lambda p: (
        kohya("lora_unet_", pairs(p.unet, in_blocks)) | kohya("lora_te_text_model_", pairs(p.text_encoder))
    ),
    "peft": lambda p: (
        spelt("unet.{}.lora_{}.weight", pairs(p.unet))
        | spelt("text_encoder.text_model.{}.lora_{}.weight", pairs(p.text_encoder))
    ),
    "diffusers": lambda p: (
        spelt("unet.{}.lora.{}.weight", pairs(p.unet, lambda n: n.endswith(ATTENTION)), ("down", "up"))
        | spelt("text_encoder.text_model.{}.lora_linear_layer.{}.weight", pairs(p.text_encoder), ("down", "up"))
    ),
    "attention processors": lambda p: {
        key.replace(".to_", ".processor.to_").replace("to_out.0", "to_out"): tensor
        for key, tensor in spelt(
            "unet.{}_lora.{}.weight", pairs(p.unet, lambda n: n.endswith(ATTENTION)), ("down", "up")
        ).items()
    },
    "kohya for SDXL": lambda p: (
        kohya(
            "lora_unet_",
            pairs(p.unet, sdxl_can_load),
            lambda name: originals.unet_layer(name, p.unet.config),
        )
        | kohya("lora_te1_text_model_", pairs(p.text_encoder))
        | kohya("lora_te2_", pairs(p.text_encoder_2, lambda name: "layers" in name))
    ),
}


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def shake(parameters, seed=0):
    """Does to an adapter what training does, as a fresh one changes nothing."""
    random = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data = parameter.data + torch.randn(parameter.shape, generator=random) / 10
