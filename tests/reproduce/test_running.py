"""`mams reproduce` training for real, on this machine and through a stand-in for Slurm's programs."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from mams_patches.data.manifest import read_manifest, write_manifest
from mams_patches.models.options import Routing
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run import open_run
from mams_tools.reproduce.options import Options
from mams_tools.reproduce.report import write_report
from mams_tools.reproduce.running import work
from mams_tools.reproduce.study import Study
from support.backbones import checkout_or_skip, micro
from support.processes import start_python
from support.runs import assert_same_weights, evaluate, train, weights_of


def arguments_for(name, table, out, **changes):
    settings = micro(name).settings | {"calibration_clips": 8} | changes
    assignments = (f"--set={key}={json.dumps(value)}" for key, value in settings.items())
    return ["reproduce", f"--table={table}", f"--backbone={name}", "--size=tiny", *assignments, "--json", "--out", out]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_it_survives_a_kill_and_a_failed_run_and_then_trains_nothing(command, manifests, tmp_path, without_java):
    out = tmp_path / "out"
    arguments = [*arguments_for("univl", 2, out, epochs=12), f"--data=youcook2={manifests('features')}", "--jobs=2"]
    baseline, mams = command(*arguments, "--dry-run")[0]["runs"]

    with (tmp_path / "log").open("w") as log:
        parent = start_python("-m", "mams_tools", *arguments, stdout=log, spawns=False)
    try:
        while not list(Path(mams["folder"], "checkpoints").glob("step-*")):
            assert parent.is_alive(), (tmp_path / "log").read_text()
            time.sleep(0.01)
        workers = psutil.Process(parent.pid).children(recursive=True)
        for worker in workers:
            worker.suspend()
        assert "another `mams reproduce`" in command(*arguments, status=2)[1]
    finally:
        parent.kill()
    for worker in workers:
        worker.resume()
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.05)
    assert command(*arguments, "--dry-run")[0]["runs"][1]["status"] == "started"

    # So high a rate overflows, which fails the sweep's run and no other.
    result, errors = command(*arguments, "--sweep=1e38", "--set=save_every=7", status=1)
    assert [run["status"] for run in result["runs"]] == ["done", "done", "failed"]
    assert "1 of 3 runs failed" in errors
    assert any(result["runs"][2]["error"] in note for note in result["tables"]["2"]["notes"])
    assert "resuming after step" in (out / "logs" / f"{mams['name']}.log").read_text()

    before = stamps(out / "runs") | stamps(out / "logs")
    again, _ = command(*arguments)
    assert stamps(out / "runs") | stamps(out / "logs") == before

    # The printed command gives the same run, and `mams evaluate` the same score.
    command(*shlex.split(mams["command"])[1:], "--out", tmp_path / "by-hand")
    assert_same_weights(weights_of(open_run(Path(mams["folder"]))), weights_of(open_run(tmp_path / "by-hand")))
    for run, row in zip((baseline, mams), again["tables"]["2"]["rows"], strict=True):
        expected = evaluate(open_run(Path(run["folder"])), metrics=["cider"], tokenizer="none")["cider"]
        assert row["cells"][3]["ours"] == pytest.approx(expected)
        assert expected > 0


def test_the_glances_rows_hold_what_evaluate_gives(manifests, tmp_path, without_java):
    settings = micro("univl").settings | {"steps": 2, "coverage": 1.0}
    data = {"youcook2": [manifests("features")]}
    study = Study(Options(tmp_path, [2], "tiny", controls=True, backbones=["univl"], data=data, settings=settings))
    (job,) = next(row for row in study.tables[2] if row.variant == "mams-glance").all_jobs
    work(job, with_timing=False)
    report = write_report(study)
    rows = {
        row["variant"]: {cell["measure"]: cell["ours"] for cell in row["cells"]} for row in report.tables["2"]["rows"]
    }
    for variant, routing in (("mams-glance", Routing()), ("mams-glance, share", Routing(small_share=0.5))):
        expected = evaluate(open_run(job.folder), routing=routing, metrics=["cider"], tokenizer="none")
        assert rows[variant]["encoded_frames"] == expected["mean_frames"]
        assert rows[variant]["small_share"] == expected["small_share"]
    assert rows["mams-glance, share"]["encoded_frames"] < rows["mams-glance"]["encoded_frames"]


@pytest.mark.parametrize("changed", ["train", "test", "weights"])
def test_a_waiting_job_refuses_inputs_that_changed_since_it_was_named(manifests, tmp_path, changed):
    clips, settings = read_manifest(manifests("features")), micro("univl").settings | {"steps": 1}
    write_manifest(manifest := tmp_path / "m.jsonl", clips)
    (weights := tmp_path / "weights.bin").write_bytes(b"one")
    given = {"data": {"youcook2": [manifest]}, "weights": {"univl": [weights]} if changed == "weights" else {}}
    job = Study(Options(tmp_path, [2], "tiny", backbones=["univl"], settings=settings, **given)).jobs[0]
    weights.write_bytes(b"other")
    write_manifest(manifest, [replace(clip, captions=("new",)) if clip.split == changed else clip for clip in clips])
    with pytest.raises(SystemExit):
        work(job, with_timing=False)
    assert "changed after the command began" in job.failure()
    assert job.is_trained() == (changed == "test")


@pytest.fixture
def slurm(tmp_path, monkeypatch, without_java):
    """The folder in which sbatch keeps each script under its id, for squeue to list and a test to run."""
    (queue := tmp_path / "queue").mkdir()
    (folder := tmp_path / "bin").mkdir()
    scripts = {
        "sbatch": f'n=$(ls {queue} | wc -l); cp "$1" {queue}/1$n; echo "Submitted batch job 1$n"',
        "squeue": f'for f in $(ls {queue}); do echo "$f $(sed -n "s/^#SBATCH --job-name=//p" {queue}/$f)"; done',
        "scontrol": f'echo "$@" > {tmp_path}/scontrol',
        "srun": 'while [ "$1" != "${1#--}" ]; do [ "$1" = --output ] && shift; shift; done; exec "$@"',
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return queue


def test_paper_runs_ask_slurm_for_their_gpus_once(command, manifests, slurm, tmp_path, monkeypatch):
    checkout_or_skip("swinbert")
    monkeypatch.setattr("mams_tools.reproduce.preflight.gigabytes_needed", lambda *given: 0)
    data = (f"--data={name}={manifests('videos')}" for name in ("msvd", "msrvtt"))
    options = (
        "--slurm",
        "--sbatch=partition=a100",
        "--sbatch=comment=a; b",
        "--sbatch=gres=tmp:1G",
        "--jobs=3",
        "--set=from_scratch=true",
        "--allow-partial",
        "--json",
    )
    arguments = ("reproduce", "--table=5", *data, *options, "--out", tmp_path / "out")
    shown = command(*arguments, "--dry-run")[0]["runs"][0]["sbatch"]
    for _ in range(2):
        result, _ = command(*arguments)
        assert result["size"] == "paper"
        assert [(run["status"], run["slurm_id"]) for run in result["runs"]] == [
            ("submitted", f"1{n}") for n in range(4)
        ]
    assert len(list(slurm.iterdir())) == 4
    assert (slurm / "10").read_text() == shown
    for option in ("gpus-per-node=8", "cpus-per-task=32", "partition=a100", "time=1440", "comment='a; b'"):
        assert f"#SBATCH --{option}\n" in (slurm / "10").read_text()
    assert ["--dependency=afterany:10" in (slurm / f"1{n}").read_text() for n in range(4)] == [False] * 3 + [True]


def test_slurms_warning_saves_and_requeues_and_moved_weights_still_resume(command, manifests, slurm, tmp_path):
    manifest = manifests("features")
    start = train(micro("univl"), manifest, tmp_path / "start", "baseline", steps=1)
    weights = chosen_checkpoint(start).weights.rename(tmp_path / "here.safetensors")
    arguments = [*arguments_for("univl", 2, tmp_path / "out", epochs=99999), f"--data=youcook2={manifest}", "--slurm"]
    for attempt in range(2):
        run = command(*arguments, f"--weights=univl={weights}")[0]["runs"][0]
        folder, script = Path(run["folder"]), slurm / run["slurm_id"]
        saved = set(folder.glob("checkpoints/step-*"))
        job = subprocess.Popen(["bash", script], env=os.environ | {"SLURM_JOB_ID": script.name}, start_new_session=True)
        try:
            while set(folder.glob("checkpoints/step-*")) <= saved:
                assert job.poll() is None
                time.sleep(0.05)
            for process in psutil.Process(job.pid).children(recursive=True):
                process.send_signal(signal.SIGUSR2)
            job.wait(120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        assert (tmp_path / "out" / "logs" / f"{run['name']}.log").read_text().count("stopped and saved") == attempt + 1
        assert (tmp_path / "scontrol").read_text() == f"requeue {script.name}\n"
        for queued in slurm.iterdir():
            queued.write_text("")  # squeue no longer names it
        weights = weights.rename(tmp_path / "moved.safetensors")


@pytest.mark.slow
def test_slurm_jobs_train_caption_and_time_table_5(command, slurm, tmp_path):
    out = tmp_path / "out"
    arguments = [*arguments_for("swinbert", 5, out, steps=2, batch_size=8), "--slurm"]
    submitted = {run["name"].rsplit("-", 2)[0]: run["slurm_id"] for run in command(*arguments)[0]["runs"]}
    jobs = [
        subprocess.Popen(["bash", slurm / submitted[name]], env=os.environ | {"SLURM_JOB_ID": submitted[name]})
        for name in ("swinbert-msvd-baseline", "swinbert-msvd-mams")
    ]
    assert [job.wait(600) for job in jobs] == [0, 0]
    result, _ = command(*arguments)
    assert [run["status"] for run in result["runs"]] == ["done", "done", "submitted", "submitted"]
    cells = {(cell["decoder"], cell["measure"]): cell for cell in result["tables"]["5"]["rows"][1]["cells"]}
    for decoder in ("upstream", "fast"):
        assert cells[decoder, "videos_small"]["ours"] + cells[decoder, "videos_large"]["ours"] == 48
        for measure in ("time_small", "time_large", "total_time"):
            assert cells[decoder, measure]["ours"] > 0
            assert cells[decoder, measure]["gain"] is not None


@pytest.mark.slow
def test_the_whole_rehearsal_fills_every_table(command, tmp_path):
    for name in ("swinbert", "mplug2", "univl"):
        checkout_or_skip(name)
    result, _ = command("reproduce", "--table=all", "--size=tiny", "--json", "--out", tmp_path)
    assert list(result["tables"]) == list("1234567")
    cells = [cell for table in result["tables"].values() for row in table["rows"] for cell in row["cells"]]
    assert all(cell["ours"] is not None and cell["paper"] is None for cell in cells if cell["measure"] != "meteor")
