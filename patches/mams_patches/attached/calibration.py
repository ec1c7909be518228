"""Setting the inference thresholds from a `Trainer`'s training set."""

import itertools
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from mams_core import without_dropout
from mams_patches.errors import UserError
from mams_patches.models.calibration import calibration_sample

VIDEOS = 256


def calibrate_on_training_set(trainer: Any, model: Any) -> None:
    """Every rank reads the same videos, so none waits for another."""
    if (rows := trainer.train_dataset) is None:
        raise UserError("MAMS calibrates on training videos; give the Trainer a train_dataset, or call calibrate")
    size = trainer.args.per_device_eval_batch_size
    loader = DataLoader(
        rows,
        size,
        sampler=None if isinstance(rows, IterableDataset) else calibration_sample(len(rows), VIDEOS),
        collate_fn=trainer._get_collator_with_removed_columns(trainer.data_collator, "calibration"),
        num_workers=trainer.args.dataloader_num_workers,
        multiprocessing_context=trainer.args.dataloader_multiprocessing_context,
    )
    with _own_randomness(), without_dropout(model), trainer.accelerator.autocast():
        batches = itertools.islice(loader, -(-VIDEOS // size))
        model.mams.calibrate(model.read_videos(trainer._prepare_inputs(batch)) for batch in batches)


@contextmanager
def _own_randomness() -> Iterator[None]:
    """A data set may draw crops or captions. Those draws must neither shift training's, nor differ between ranks."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        yield
