"""Chooses what to observe of a pipeline that has no family, and declares its family from the observation's record."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError, suggest
from modelkiln.models import loras, observed, observed_families
from modelkiln.models.dims import SEQUENCE, SIDES, Axis
from modelkiln.models.sampling import DENOISERS, if_set, refuse, size_to_draw
from modelkiln.models.spec import Component, Family, Model, ObservedCall, ObservedNetwork, PromptLimits, Sampling
from modelkiln.models.tasks import FROM_PICTURE, FROM_TEXT, INPAINT, choose_task
from modelkiln.util.wording import quoted

Record = Mapping[str, Any]
"""A record is the JSON that observing a pipeline gives."""
FRAMES = "frames"
PICTURES = {"image": "image", "mask": "mask_image", "hint": "control_image"}
"""These settings are pictures, which diffusers' pipelines take under these names."""
_OF_A_CALL = {
    "prompt": "prompt",
    "negative_prompt": "negative_prompt",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "strength": "strength",
    "image_guidance": "image_guidance_scale",
    "conditioning_scale": "controlnet_conditioning_scale",
}
ARGUMENTS = {FRAMES: "num_frames", SEQUENCE.name: "max_sequence_length", **PICTURES, **_OF_A_CALL}
"""Each of these settings is given to a pipeline as this argument."""
PRODUCTS = ("pictures", "video", "sound")
_CONTROLNET, _TRUE_GUIDANCE = "controlnet", "true_cfg_scale"
ADDED_PARTS = (_CONTROLNET,)
"""The settings may give a pipeline these parts though its index lists none, and diffusers then has a class for it."""
UNOBSERVED = Family("a pipeline of no family", (), (), lambda model: {}, precision="bf16")
"""A pipeline is of this family until it has been observed."""
_DENOISER = re.compile(rf"({'|'.join((*DENOISERS, 'prior', _CONTROLNET))})(_\d|_ref)?")


def choose_denoisers(calls: Mapping[str, int]) -> list[str]:
    """Returns the parts that run at a pipeline's steps, given how often each was called."""
    if not any(calls.values()):
        raise KilnError("The pipeline calls none of its networks, so there is nothing to build. Name another source.")
    named = sorted(
        (part for part in calls if calls[part] and _DENOISER.fullmatch(part)), key=lambda p: _CONTROLNET in p
    )
    return named or [max(calls, key=calls.__getitem__)]


def workflows_of(
    stated: type, parts: Collection[str], asked: str | None, given: Collection[str]
) -> tuple[str, dict[str, str]]:
    """Returns the class of the pipeline that is asked for, and that of each workflow that diffusers knows for it."""
    import inspect

    from diffusers.pipelines import auto_pipeline as auto

    name, usual = auto._get_model(stated.__name__), stated.__name__
    is_classic = "blocks" not in (parameters := inspect.signature(stated).parameters)
    if _CONTROLNET in parts and _CONTROLNET not in parameters and is_classic:
        name = f"{name}-{_CONTROLNET}"
        usual = getattr(auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.get(name), "__name__", "")
        stated = auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.get(name, stated)
    mappings = {
        FROM_TEXT: auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
        FROM_PICTURE: auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
        INPAINT: auto.AUTO_INPAINT_PIPELINES_MAPPING,
    }
    workflows = {workflow: classes[name].__name__ for workflow, classes in mappings.items() if name in classes}
    if not asked and not set(given) <= inspect.signature(stated.__call__).parameters.keys():
        asked = INPAINT if PICTURES["mask"] in given else FROM_PICTURE
    # `sample` refuses a workflow that there is none of.
    chosen = workflows.get(str(asked), usual)
    if not chosen:
        raise KilnError(f"diffusers has no {_CONTROLNET} for {stated.__name__}. Remove that setting.")
    return chosen, workflows


def in_pytorch_notice(part: str, why: str) -> str:
    return f"The {part} has no engine and runs in PyTorch, because {why}."


def declared_in(record: Record) -> observed_families.ObservedFamily | None:
    """Returns the family that adds to a record, if there is one."""
    return observed_families.of_denoiser(record.get("family"))


def network_in(record: Record, component: str, values: Path = Path()) -> ObservedNetwork:
    entry = record["components"][component]
    library, class_name, _ = record["parts"][entry["part"]]
    calls = [ObservedCall(*fields) for fields in entry["calls"]]
    return ObservedNetwork(component, library, class_name, calls, entry["facts"], entry["digest"], values)


def _pipeline(record: Record, model: Model) -> str:
    if not (asked := model.sample.task):
        return str(record["pipeline"])
    if (task := record.get("task")) and (declared := declared_in(record)):
        if choose_task(model, *declared.workflows) != task:
            raise KilnError(f"Model {model.name!r} was built for {task}. Build it again with task={asked}.")
        return str(record["pipeline"])
    if asked not in record["workflows"]:
        hint = suggest(asked, record["workflows"]) or "Leave it out."
        raise KilnError(f"Model {model.name!r} has no workflow {quoted(asked)}. {hint}")
    return str(record["workflows"][asked])


def _sampling(record: Record, model: Model) -> Sampling:
    settings, parameters, pipeline = model.sample, record["parameters"], _pipeline(record, model)
    names = ARGUMENTS | ({"guidance": _TRUE_GUIDANCE} if ARGUMENTS["guidance"] not in parameters else {})
    takes = [setting for setting, name in names.items() if name in parameters]
    if record.get("task"):
        takes = [setting for setting in takes if setting not in PICTURES or PICTURES[setting] in record["pictures"]]
    if pipeline == record["pipeline"]:
        refuse(model, f"draws with {pipeline}", *(name for name in (*_OF_A_CALL, *PICTURES) if name not in takes))
    given = if_set(**{names[setting]: getattr(settings, setting) for setting in _OF_A_CALL})
    if len(scales := given.get(_OF_A_CALL["conditioning_scale"], ())) == 1:
        given[_OF_A_CALL["conditioning_scale"]] = scales[0]
    images = {
        name: getattr(settings, setting) or () for setting, name in PICTURES.items() if name in record["pictures"]
    }
    sizes = [{side: variant[side][1] for side in SIDES if side in variant} for variant in record["sizes"]]
    size = size_to_draw(model, sizes)
    takes_size = "height" in parameters
    frames = {ARGUMENTS[FRAMES]: record["sizes"][0][FRAMES][1]} if FRAMES in record["sizes"][0] else {}
    tokenizers = {
        part: kind for part, (_, kind, config) in record["parts"].items() if config is None and "Tokenizer" in kind
    }
    # CLIP's few tokens stand beside another encoder's in several pipelines.
    short = tuple(part for part, kind in tokenizers.items() if kind.startswith("CLIP"))
    spare = tuple(name for name, entry in record["components"].items() if entry["is_spare"])
    lacking = next((setting for setting, name in PICTURES.items() if name in images and not images[name]), None)
    return Sampling(
        pipeline,
        tuple(component.name for component in _components(record) if component.name not in spare),
        record["denoiser"],
        given | (size if takes_size else {}),
        images,
        scaled_to={name: (size["width"], size["height"]) for name in images if len(size) == 2 and not takes_size},
        spare=spare,
        needs_prompt="prompt" in parameters and "prompt" not in record["defaults"],
        lacks=lacking and f"{pipeline} works from a picture. Add {lacking}=FILE.png.",
        defaults=frames | record["defaults"],
        prompt_limits=PromptLimits(short if len(short) < len(tokenizers) else (), is_fixed=SEQUENCE.name not in takes),
        takes=(*takes, *(("task", "image", "mask", "strength") if record["workflows"] else ())),
        frame_rate=record["frame_rate"],
        sample_rate=record["sample_rate"],
        products=tuple(record["products"]),
    )


def _components(record: Record) -> list[Component]:
    # A network that stays in PyTorch is shipped as its files, as a tokenizer is.
    as_files = [
        part for part, (*_, config) in record["parts"].items() if config is None or part in record["in_pytorch"]
    ]
    found = [Component(part, part, has_graph=False) for part in as_files]
    precisions = declared.precisions if (declared := declared_in(record)) else {}
    for name, entry in record["components"].items():
        networks = (observed.network(network_in(record, name)),)
        found.append(Component(name, entry["part"], networks, precision=precisions.get(entry["part"])))
    return found


def lenders_in(record: Record) -> set[str]:
    """Returns the parts whose layers another network has a copy of. A LoRA would not reach that."""
    return {part for entry in record["components"].values() for part in entry["facts"]["lenders"]}


def family_of(record: Record) -> Family:
    roots = {entry["part"]: entry["facts"]["roots"] for entry in record["components"].values()}
    targets = declared.loras if (declared := declared_in(record)) else ()
    plain = roots.keys() - lenders_in(record) - {target.part for target in targets}
    return UNOBSERVED._replace(
        name=declared.name if declared else record["pipeline"],
        pipelines=() if record.get("is_alone") else (record["pipeline"],),
        components=tuple(_components(record)),
        axes=(Axis(FRAMES, "f"),) if FRAMES in record["sizes"][0] else (),
        sampling=partial(_sampling, record),
        loras=(*targets, *(loras.by_own_names(part, names) for part, names in roots.items() if part in plain)),
        not_in_bundle_index=(),
        record=record,
    )
