"""The parts inside one file, in the original authors' names or in diffusers'."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints import inferred
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.parts import Part
from modelkiln.checkpoints.tensors import Stored
from modelkiln.checkpoints.trees import Place
from modelkiln.errors import KilnError
from modelkiln.launch import run_worker
from modelkiln.models.declaration import Config
from modelkiln.progress import Say
from modelkiln.store import digests, folders, memo
from modelkiln.store.cache import cache_folder


@dataclass(frozen=True)
class _Kind:
    part: str
    class_name: str
    prefixes: tuple[str, ...]
    marker: str
    """A tensor that only this kind has."""
    infer: Callable[[inferred.Shapes], dict[str, Any]]
    converter: str | None = None
    """None where the names are already the library's."""


_UNET, _CONTROLNET = ("unet", "UNet2DConditionModel"), ("controlnet", "ControlNetModel")
_VAE, _FLUX = ("vae", "AutoencoderKL"), ("transformer", "FluxTransformer2DModel")
_TEXT, _TEXT_2 = ("text_encoder", "CLIPTextModel"), ("text_encoder_2", "CLIPTextModelWithProjection")
_DENOISER = ("model.diffusion_model.", "")
_CLIP = (
    "cond_stage_model.transformer.",
    "conditioner.embedders.0.transformer.",
    "text_encoders.clip_l.transformer.",
    "",
)
_OPEN_CLIP_MARKER = "transformer.resblocks.0.attn.in_proj_weight"
_KINDS = (
    _Kind(*_UNET, _DENOISER, "output_blocks.0.0.in_layers.0.weight", inferred.unet, "unet"),
    _Kind(*_UNET, ("",), "up_blocks.0.resnets.0.time_emb_proj.weight", inferred.unet),
    _Kind(*_CONTROLNET, ("control_model.", ""), "input_hint_block.0.weight", inferred.controlnet, "controlnet"),
    _Kind(*_CONTROLNET, ("",), "controlnet_cond_embedding.conv_in.weight", inferred.controlnet),
    _Kind(*_VAE, ("first_stage_model.", "vae.", ""), "decoder.mid.block_1.conv1.weight", inferred.vae, "vae"),
    _Kind(*_VAE, ("",), "decoder.mid_block.resnets.0.conv1.weight", inferred.vae),
    _Kind(*_FLUX, _DENOISER, "double_blocks.0.img_attn.qkv.weight", inferred.flux, "flux"),
    _Kind(*_FLUX, ("",), "single_transformer_blocks.0.proj_mlp.weight", inferred.flux),
    _Kind(*_TEXT, _CLIP, "text_model.embeddings.token_embedding.weight", inferred.clip),
    _Kind(*_TEXT, _CLIP, "embeddings.token_embedding.weight", inferred.clip),
    _Kind(*_TEXT, ("cond_stage_model.model.",), _OPEN_CLIP_MARKER, inferred.clip, "open_clip"),
    _Kind(
        *_TEXT_2,
        tuple(f"conditioner.embedders.{n}.model." for n in (1, 0)),
        _OPEN_CLIP_MARKER,
        inferred.clip,
        "open_clip",
    ),
    _Kind(
        "text_encoder_2",
        "T5EncoderModel",
        ("text_encoders.t5xxl.transformer.", ""),
        "encoder.final_layer_norm.weight",
        inferred.t5,
    ),
)


class FilePart(Part):
    """diffusers' converters say which tensor goes where. That depends on no value, so it is cached."""

    def __init__(
        self, place: Place, kind: _Kind, names: dict[str, str], shapes: inferred.Shapes, config: Config
    ) -> None:
        super().__init__(place, kind.class_name, config, [place.path])
        self._names, self._shapes = names, shapes
        self._request = {"converter": kind.converter, "shapes": shapes, "config": config} if kind.converter else None

    @property
    def _plan_file(self) -> Path:
        key = [self._request, installed.version("diffusers"), installed.recipe("workers/convert.py")]
        return cache_folder("conversions") / digests.of_json(key) / "plan.json"

    def _plan(self) -> dict[str, list[Any]] | None:
        """A module's tensor → [its source, its shape, moves]."""
        if self._request is None:
            return {name: [name, shape, []] for name, shape in self._shapes.items()}
        with contextlib.suppress(OSError, ValueError, TypeError):
            digest, plan = json.loads(self._plan_file.read_bytes())
            return plan if digests.of_json(plan) == digest else None
        return None

    def is_awaited(self) -> bool:
        return not self._known and self._plan() is None

    def fetch(self, say: Say) -> None:
        if self._request is None or not self.is_awaited():
            return
        file = self._plan_file
        with folders.claimed(file.parent) as staging:
            if self.is_awaited():
                try:
                    plan = run_worker("convert", self._request, staging, file.with_name("convert.log"))
                except KilnError as error:
                    raise KilnError(f"Cannot read the {self.class_name} in {self.place}. {error}") from None
                folders.replace_text(file, json.dumps([digests.of_json(plan), plan]))

    def read(self) -> dict[str, Stored]:
        stored, plan = stored_tensors(self.files[0]), self._plan()
        sources = {name: stored.get(in_file) for name, in_file in self._names.items()}
        if plan is None or any(not each or each.shape != self._shapes[name] for name, each in sources.items()):
            raise memo.ChangedWhileRead(str(self.place))
        return {name: stored[self._names[source]].moved(shape, moves) for name, (source, shape, moves) in plan.items()}

    def for_the_library(self) -> dict[str, Any]:
        stored = stored_tensors(self.files[0])
        tensors = {name: stored[in_file] for name, in_file in self._names.items()}
        return {"tensors": tensors, "converter": self._request and self._request["converter"], "config": self.config}


class SingleFile:
    def __init__(self, place: Place) -> None:
        self.place, self.header = place, header_of(place.path)
        tensors = self.header["tensors"]
        self._found: dict[str, tuple[_Kind, str]] = {}
        for kind in _KINDS:
            for prefix in kind.prefixes:
                if prefix + kind.marker in tensors:
                    self._found.setdefault(kind.part, (kind, prefix))
        if not self._found:
            is_lora = any("lora" in name for name in tensors)
            cure = "It is a LoRA: put it in `loras`." if is_lora else "Name a checkpoint of one of those."
            raise KilnError(f"{place} holds no part of Stable Diffusion 1.x or 2.x, SDXL or FLUX.1. {cure}")
        if "difference" in tensors:
            raise KilnError(f"{place} holds only a ControlNet's difference from a UNet. Use the whole ControlNet.")

    @property
    def parts(self) -> list[str]:
        return list(self._found)

    def is_original(self, part: str) -> bool:
        kind, prefix = self._found[part]
        return bool(kind.converter or prefix)

    def shapes(self, part: str) -> dict[str, Any]:
        prefix = self._found[part][1]
        tensors = self.header["tensors"].items()
        return {name.removeprefix(prefix): entry[1] for name, entry in sorted(tensors) if name.startswith(prefix)}

    def inferred_config(self, part: str) -> dict[str, Any]:
        try:
            return self._found[part][0].infer(self.shapes(part))
        except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
            raise KilnError(
                f"The {part} in {self.place} is incomplete or not of a standard kind ({error}). "
                'Set base = "a diffusers folder or hub id" that has its config.'
            ) from None

    def open(self, part: str, config: Config, ema: bool = False) -> Part:
        (kind, prefix), shapes = self._found[part], self.shapes(part)
        names = {name: prefix + name for name in shapes}
        if ema and part == "unet":
            names = {name: "model_ema.diffusion_model" + name.replace(".", "") for name in shapes}
            if absent := [name for name in names.values() if name not in self.header["tensors"]]:
                raise KilnError(f"ema is set, but {self.place} has no EMA weights ({absent[0]}). Remove the setting.")
        return FilePart(self.place, kind, names, shapes, config)
