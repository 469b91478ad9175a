"""Compares the optimized graph, and the engine where it can run, with PyTorch."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from modelkiln.requests import VerifyRequest
from modelkiln.runtime.examples import example_inputs
from modelkiln.util import progress
from modelkiln.verify import compare
from modelkiln.verify.reference import Reference

OUR_MERGE = (
    "not checked: the merging of the weights, as neither diffusers nor PEFT loads these files whole. "
    "PyTorch was given modelkiln's result."
)


def cure_for(request: VerifyRequest, overflow: dict[str, Any] | None) -> str:
    if overflow and not overflow["module"]:
        return f"fp16 overflows in the top module's own code, at {overflow['magnitude']:.3g}. Build in bf16 or fp32."
    if overflow:
        kept = ", ".join(f'"{each}"' for each in (*request.keep_fp32, overflow["keep_fp32"]))
        return (
            f"fp16 overflows first in {overflow['module']}, at {overflow['magnitude']:.3g}. "
            f"Set keep_fp32 = [{kept}] under [components.{request.component}], or build in bf16."
        )
    if request.precision == "fp32":
        return "Rounding cannot explain that: do not ship it, and please report it."
    return "Verify fp32 too: if that passes, widen some layers with keep_fp32, or raise `tolerance`."


def run(request: VerifyRequest, folder: Path) -> dict[str, Any]:
    asked, tolerances = request.comparison, request.tolerances
    inputs = example_inputs(asked.module, asked.sizes)
    progress.phase("running PyTorch")
    # Copies, as a module may change its inputs in place.
    tensors = {name: torch.tensor(values) for name, values in inputs.items()}
    reference = Reference(asked.module, asked.reference.value, folder)
    expected = {name: each.numpy() for name, each in reference(tensors).items()}
    has_our_merge = reference.has_our_merge
    del reference

    found = compare.findings(asked, inputs, expected, tolerances)
    heading = {**tolerances.heading(), "sizes": asked.sizes}
    stats = compare.report(found, heading, folder / asked.output, "PyTorch", partial(cure_for, request))
    if has_our_merge:
        stats["summary"].append(OUR_MERGE)
    return stats
