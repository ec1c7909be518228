"""What a dry run tells besides its commands: the GPU memory of the runs, and their scripts for Slurm."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mams_tools.reproduce.jobs import Job
from mams_tools.reproduce.memory.estimate import HOW, estimate
from mams_tools.reproduce.running import slurm
from mams_tools.reproduce.study import Study

MEMORY_LABEL = "Estimated memory on each GPU while training. No GPU has confirmed these figures."


def preview(study: Study, plan: dict[str, Any], at_once: int) -> tuple[dict[str, Any], list[str]]:
    """`plan` with those added, and the same as paragraphs."""
    jobs, sbatch = study.jobs, study.options.sbatch
    scripts = {} if sbatch is None else slurm.scripts(jobs, at_once, sbatch)
    runs = [
        run | {"gpu_memory": (found := estimate(job.plan)) and asdict(found), "sbatch": scripts.get(job)}
        for job, run in zip(jobs, plan["runs"], strict=True)
    ]
    paragraphs = list(_script_paragraphs(scripts))
    if not study.options.is_rehearsal:
        paragraphs.append("\n".join([MEMORY_LABEL, *_memory_lines(jobs), textwrap.fill(HOW, 110)]))
        paragraphs += ["Add --slurm to see the sbatch scripts."] * (sbatch is None)
    if any(job.source.problem or job.weights.problem for job in jobs):
        paragraphs.append("A run is named after its data and weights. Give those that are missing before you train.")
    if any(job.source.is_generated and not job.source.manifest.is_file() for job in jobs):
        paragraphs.append("These commands read videos that are generated when you first leave out --dry-run.")
    note = None if study.options.is_rehearsal else f"{MEMORY_LABEL} {HOW}"
    return plan | {"runs": runs, "gpu_memory_note": note}, paragraphs


def _script_paragraphs(scripts: dict[Job, str]) -> Iterator[str]:
    alike: dict[str, list[Job]] = {}
    for job, script in scripts.items():
        alike.setdefault(re.sub(r"#SBATCH --(job-name|dependency)=.*\n", "", script), []).append(job)
    for first, *others in alike.values():
        more = f", and but for its name and dependency, of {len(others)} more" if others else ""
        yield f"The sbatch script of {first.name}{more}:\n{scripts[first].rstrip()}"


def _memory_lines(jobs: Sequence[Job]) -> list[str]:
    lines = []
    for plan in (job.plan for job in jobs):
        figures = "no estimate, as no model with these frames was counted"
        if (found := estimate(plan)) is not None:
            span = " to ".join(dict.fromkeys(f"{size:.1f}" for size in (found.low_gigabytes, found.high_gigabytes)))
            figures = f"{span} GB ({found.parameters / 1e6:.0f}M parameters, micro-batch of {found.videos})"
        model = f"{plan.backbone} {plan.method}, {plan.settings.frames} frames, {plan.settings.precision}"
        lines.append(f"  {model + ':':<42} {figures}")
    return list(dict.fromkeys(lines))
