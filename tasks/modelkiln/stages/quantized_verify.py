"""Makes the steps that verify a quantized artifact."""

from functools import partial

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.config.prompts import read_prompts
from modelkiln.errors import KilnError
from modelkiln.requests import BenchRequest, QuantizedVerifyRequest, Tolerances, VerifyRequest
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparison import TF32_TOLERANCE, TOLERANCES, comparison
from modelkiln.stages.compile import Engine, engines
from modelkiln.stages.denoising import PipelineRuns, alone
from modelkiln.stages.trace import kept_in_fp32, trace
from modelkiln.store.layout import LAYOUT

# Each is a few times the error of one layer with normal weights and inputs. The precision's own is added.
_FROM_FLOAT = {"w8": 0.05, "w4": 0.3, "int8": 0.1, "fp8": 0.2}


def verifying_run(artifact: Artifact) -> PipelineRuns | str:
    """Returns the run that gives an artifact its inputs, or else why there is none."""
    read_prompts(artifact.build.calibration_prompts)  # A fault in that file is no reason to go without it.
    try:
        return PipelineRuns(artifact, is_verifying=True)
    except KilnError as error:
        return str(error)


def verify_quantized(artifact: Artifact) -> list[Step]:
    run, build, own = artifact.get(verifying_run), artifact.build, TOLERANCES[artifact.precision]

    def wrap(engine: Engine, request: BenchRequest, scan: Scan) -> QuantizedVerifyRequest:
        has_tf32 = engine.placement.backend.resolve_options(build.options, artifact.precision).get("tf32")
        tolerances = Tolerances(own, max(own, TF32_TOLERANCE) if has_tf32 else None)
        return QuantizedVerifyRequest(
            VerifyRequest(request, tolerances, artifact.component, artifact.precision, kept_in_fp32(artifact)),
            artifact.suffix,
            build.keep_float,
            build.tolerance or round(_FROM_FLOAT[artifact.suffix] + own, 2),
            scan.output(artifact.get(trace), LAYOUT),
            {"run": alone(artifact, scan) if isinstance(run, str) else run.request(scan)},
            engine.graph.shapes(scan),
            run if isinstance(run, str) else None,
        )

    steps = [
        comparison("verify", artifact, each, partial(wrap, each), each.placement.local_gpu_id)
        for each in artifact.get(engines)
    ]
    more = [artifact.get(trace)] if isinstance(run, str) else run.needs
    return [step._replace(needs=list({id(each): each for each in (*more, *step.needs)}.values())) for step in steps]
