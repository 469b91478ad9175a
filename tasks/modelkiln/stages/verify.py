"""Compares the optimized graph, and the engine where it can run, with PyTorch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.stages import Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparing import Comparer, for_every_engine
from modelkiln.stages.trace import kept_in_fp32
from modelkiln.util import progress
from modelkiln.verify.comparison import Comparison, Tolerances

OUR_MERGE = (
    "not checked: the merging of the weights, as neither diffusers nor PEFT loads these files whole. "
    "PyTorch was given modelkiln's result."
)


class VerifyRequest(NamedTuple):
    comparison: Comparison
    tolerances: Tolerances
    component: str
    precision: str
    keep_fp32: Sequence[str]

    @classmethod
    def of(cls, comparer: Comparer, scan: Scan, tolerance: float | None) -> "VerifyRequest":
        artifact = comparer.artifact
        tolerances = comparer.tolerances(artifact.precision, tolerance)
        comparison = comparer.comparison(scan)
        return cls(comparison, tolerances, artifact.component, artifact.precision, kept_in_fp32(artifact))

    def cure(self, overflow: Mapping[str, Any] | None) -> str:
        """Says what to do about a failure, given the first overflow of fp16 if there was one."""
        if overflow:
            magnitude = f"{overflow['magnitude']:.3g}"
            if not overflow["module"]:
                return f"fp16 overflows in the top module's own code, at {magnitude}. Build in bf16 or fp32."
            kept = ", ".join(f'"{pattern}"' for pattern in (*self.keep_fp32, overflow["keep_fp32"]))
            return (
                f"fp16 overflows first in {overflow['module']}, at {magnitude}. "
                f"Set keep_fp32 = [{kept}] under [components.{self.component}], or build in bf16."
            )
        if self.precision == "fp32":
            return "Rounding cannot explain that: do not ship it, and please report it."
        return "Verify fp32 too: if that passes, widen some layers with keep_fp32, or raise `tolerance`."


def verify(artifact: Artifact) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        request = VerifyRequest.of(comparer, scan, artifact.build.tolerance)
        return comparer.action(__name__, ("stages/verify.py",), request, scan)

    return for_every_engine("verify", artifact, action)


def run(request: VerifyRequest, folder: Path) -> Stats:
    from modelkiln.runtime.examples import example_inputs
    from modelkiln.verify import compare
    from modelkiln.verify.reference import Reference

    asked, tolerances = request.comparison, request.tolerances
    inputs = example_inputs(asked.module, asked.sizes)
    progress.phase("running PyTorch")
    reference = Reference(asked.module, asked.reference.value, folder)
    expected, has_our_merge = reference.results(inputs), reference.has_our_merge
    del reference

    found = compare.findings(asked.candidate, inputs, expected, tolerances)
    heading = {**tolerances.heading(), "sizes": asked.sizes}
    stats = compare.report(found, heading, folder / asked.candidate.output, "PyTorch", request.cure)
    if has_our_merge:
        stats["summary"].append(OUR_MERGE)
    return stats


STAGE = Stage("verify", ["float"], verify)
