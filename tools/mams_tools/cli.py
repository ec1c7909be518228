"""The entry point of the `mams` command."""

import io
import sys

from mams_patches.errors import exit_on_error
from mams_tools.commands import bench, caption, patches, show
from mams_tools.commands.research import convert_clip, regress, reproduce
from mams_tools.commands.training import compare, evaluate, export, prepare, score, settings, train
from mams_tools.commands.upkeep import cache, doctor
from mams_tools.invocation.program import Program
from mams_tools.output import configure_logging

app = Program("Model-Agnostic Module Selection for video captioning.")

app.add("Caption", caption.caption)
app.add("Caption", show.explain)
app.add("Caption", show.demo)

app.add("Train", prepare.prepare, prepare.PrepareCommand)
app.add("Train", settings.settings)
app.add("Train", train.train)
app.add("Train", export.export)

app.add("Measure", evaluate.evaluate)
app.add("Measure", compare.compare)
app.add("Measure", score.score)
app.add("Measure", bench.bench)

app.add("Reproduce the paper", reproduce.reproduce)
app.add("Reproduce the paper", reproduce.check_baseline)
app.add("Reproduce the paper", regress.regress)

app.add("Upstream checkouts", patches.fetch)
app.add("Upstream checkouts", patches.apply_patches)
app.add("Upstream checkouts", patches.revert_patches)
app.add("Upstream checkouts", patches.patch_status)
app.add("Upstream checkouts", patches.regenerate_patches)
app.add("Upstream checkouts", convert_clip.convert_clip)

app.add("This installation", doctor.doctor)
app.add("This installation", cache.cache)


def main() -> None:
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A caption or file name may not fit the terminal's encoding.
    with exit_on_error():
        app(prog_name="mams")
