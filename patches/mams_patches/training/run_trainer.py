"""The trainer of `mams train`: it also fixes the batches, validates, saves and resumes.

Calibration and validation give way, within one batch, when any rank is asked to stop.
"""

import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch

from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.errors import TrainingError, UserError
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate
from mams_patches.models.captioner import Captioner, own_share
from mams_patches.models.precision import check_gpu_for_paper_size, warn_of_gpu_fault
from mams_patches.models.weights import load_exactly, save_weights, save_with_torch
from mams_patches.ranks import derived_seed
from mams_patches.scoring import score
from mams_patches.training import checkpoints
from mams_patches.training.run import Run
from mams_patches.training.sampling import epoch_loader, random_state, set_random_state
from mams_patches.training.settings import TrainSettings
from mams_patches.training.trainer import Epochs, Trainer, trainer_in_charge

log = logging.getLogger(__name__)
Stopped = Callable[[], int]


def updates_per_epoch(settings: TrainSettings, clips: Sequence[Clip]) -> int:
    """The samples that do not fill a last batch sit out the epoch."""
    samples = settings.samples(clips)
    if samples < settings.batch_size:
        raise UserError(
            f"the training split has only {samples} {settings.sample_unit}; lower batch_size from {settings.batch_size}"
        )
    return samples // settings.batch_size


class _Finished(BaseException):
    """Leaves upstream's loop, which cannot run without a single batch."""


class RunTrainer(Trainer):
    """`epochs`, `accumulation`, `per_epoch` and `total_updates` are what a backbone must tell upstream."""

    keeps_run = True
    settings: TrainSettings

    def __init__(self, run: Run, settings: TrainSettings, train: Sequence[Clip], val: Sequence[Clip]) -> None:
        if run.size == "paper":
            check_gpu_for_paper_size()
        warn_of_gpu_fault()
        self.per_epoch = updates_per_epoch(settings, train)
        total = settings.steps or settings.epochs * self.per_epoch
        super().__init__(settings, run.logs, settings.accumulation, math.ceil(total / self.per_epoch))
        self.run, self.train_clips, self.val_clips, self.total_updates = run, train, val, total
        self._last = next(reversed(checkpoints.list_checkpoints(run)), None)
        self.update = self._last.step if self._last else 0
        self._signal = 0
        self._started = False

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        with ExitStack() as self._cleanup, suppress(_Finished):
            self._cleanup.callback(trainer_in_charge.reset, trainer_in_charge.set(self))
            yield
        if self.update != self.total_updates:
            raise TrainingError(f"the training loop ended after {self.update} of {self.total_updates} steps")

    def watch(self, loader: Any) -> Epochs:
        self.loader = loader
        return Epochs(self, loader, self.per_epoch * self.accumulation)

    def _numbered_batches(self) -> Iterator[tuple[int, Any]]:
        before = self.epoch * self.per_epoch
        updates = range(self.update - before, min(self.per_epoch, self.total_updates - before))
        if not updates and (self._started or self.update < self.total_updates):
            return iter(())
        if not self._started:
            self._start()
        loader = epoch_loader(self.loader, self.settings, self.run.seed, self.epoch, updates)
        return enumerate(loader, updates.start * self.accumulation)

    def _start(self) -> None:
        """Restore as late as this, so that upstream's passes over the finished epochs cannot undo any of it."""
        self._started = True
        self._cleanup.callback(self.monitor.close)
        if self._last is not None:
            self._restore(self._last)
        else:
            torch.manual_seed(derived_seed(self.run.seed, ranks.rank()))  # Each rank gets its own dropout.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._note_signal))
        if self._last is not None:
            self._complete(self._last)

    def _note_signal(self, number: int, frame: Any) -> None:
        self._signal = number

    def _stop_request(self) -> int:
        return self._signal

    def _after_update(self, stop_signal: int) -> None:
        every = self.settings.save_every
        if self._ends_epoch or stop_signal or (every and self.update % every == 0):
            self._save()

    @property
    def _ends_epoch(self) -> bool:
        return self.update == self.total_updates or self.update % self.per_epoch == 0

    @property
    def _validates(self) -> bool:
        return self._ends_epoch and self.settings.checkpoint == "best"

    def _save(self) -> None:
        """A scheduler kills a job soon after its signal, so a stop cuts calibration and validation short."""
        if not torch.stack([parameter.isfinite().all() for parameter in self.captioner.model.parameters()]).all():
            raise TrainingError(f"the weights are not finite after step {self.update}; try a lower learning_rate")
        is_measured, val_score = self._measure()
        final = is_measured and self.update == self.total_updates
        self._write(val_score, final)
        if not final:
            self._stop_if_asked()

    def _complete(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Do what a stop left undone at an epoch's end, so that the run chooses as one that was never stopped."""
        final = self.update == self.total_updates
        if not final and not (self._validates and checkpoint.val_score is None):
            return
        is_measured, val_score = self._measure()
        if is_measured and ranks.rank() == 0:
            with checkpoints.amended(self.run, checkpoint, val_score, final) as weights:
                save_weights(self.captioner.model.state_dict(), weights)
        if is_measured and final:
            raise _Finished
        self._stop_if_asked()

    def _measure(self) -> tuple[bool, float | None]:
        """Calibrate, and validate if it is due. Returns whether no stop came between, and the score."""
        with self.between_steps(), ExitStack() as afterwards:
            if (mams := self.captioner.mams) is not None:
                afterwards.callback(mams.noise.set_state, mams.noise.get_state())
            clips, limit = self.train_clips, self.settings.calibration_clips
            calibrated = calibrate_unless_stopped(self.captioner, clips, limit, self._stop_request)
            if not calibrated or not self._validates:
                return calibrated, None
            return (val_score := self._validate()) is not None, val_score

    def _validate(self) -> float | None:
        metric = self.settings.best_metric
        if (value := score_unless_stopped(self.captioner, self.val_clips, metric, self._stop_request)) is not None:
            self.monitor.show_value(f"val/{metric}", value, self.update)
        return value

    def _stop_if_asked(self) -> None:
        if number := max(ranks.gather(self._signal)):
            if ranks.rank() == 0:
                log.warning("stopped and saved at step %d; go on with --resume", self.update)
            raise SystemExit(128 + number)

    def _write(self, val_score: float | None, final: bool) -> None:
        model, mams = self.captioner.model, self.captioner.mams
        with checkpoints.new_checkpoint(self.run, self.update, val_score, final) as folder:
            if ranks.rank() == 0:
                save_weights(model.state_dict(), folder / checkpoints.WEIGHTS)
            if final:
                return  # A finished run is never resumed, and the optimiser is twice the size of the weights.
            state = {
                "engine": self.engine.state_dict(),
                "schedules": [schedule.state_dict() for schedule in self.schedules],
                "random": random_state(),
                "noise": None if mams is None else mams.noise.get_state(),
            }
            save_with_torch(state, checkpoints.rank_file(folder))

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        load_exactly(self.captioner.model, checkpoint.weights)
        with torch.serialization.safe_globals(self.engine.stored_types()):
            state = torch.load(checkpoints.rank_file(checkpoint.folder), map_location="cpu", weights_only=True)
        self.engine.load_state_dict(state["engine"])
        for schedule, saved in zip(self.schedules, state["schedules"], strict=True):
            schedule.load_state_dict(saved)
        set_random_state(state["random"])
        if (mams := self.captioner.mams) is not None:
            mams.noise.set_state(state["noise"])


def calibrate_unless_stopped(captioner: Captioner, clips: Sequence[Clip], limit: int, stopped: Stopped) -> bool:
    """Whether it got to the end. If not, the model is left without thresholds."""
    if any(ranks.gather(stopped())):
        return False
    with _batches_until(stopped, captioner):
        calibrate(captioner, clips, limit)
    if (was_cut := any(ranks.gather(stopped()))) and (mams := captioner.mams) is not None:
        mams.calibration.values = mams.calibration.values[:0]
    return not was_cut


def score_unless_stopped(captioner: Captioner, clips: Sequence[Clip], metric: str, stopped: Stopped) -> float | None:
    with _batches_until(stopped, captioner):
        rows = own_share(captioner.predictions, clips)
    shares, requests = zip(*ranks.gather((rows, stopped())), strict=True)
    if any(requests):
        return None
    captions = {row["id"]: row["caption"] for share in shares for row in share}
    return score(captions, {clip.id: clip.captions for clip in clips}, [metric], tokenizer="python").values[metric]


@contextmanager
def _batches_until(stopped: Stopped, captioner: Captioner) -> Iterator[None]:
    def batches(original: Callable[..., Any], clips: Sequence[Clip]) -> Iterator[Any]:
        with closing(original(clips)) as coming:
            for batch in coming:
                yield batch
                if stopped():
                    return

    with Hooks() as hooks:
        hooks.wrap(captioner, "batches", batches)
        yield
