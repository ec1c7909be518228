"""`--nproc`: ranks caption a share of the videos each, and this process alone writes what they make."""

import contextlib
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Client, Listener
from pathlib import Path

from mams.model import Model
from mams.streaming import Made, Skipped, Task, results
from mams_patches import ranks
from mams_patches.launch import check_rank_count, run_on_ranks

Take = Callable[[Made | Skipped], None]


def caption_on_ranks(count: int, model: Model, task: Task, take: Take) -> None:
    """`take` is called for one result at a time, and what it raises stops every rank."""
    check_rank_count(count)
    turn, finished, stopped = threading.Lock(), threading.Barrier(count), threading.Event()

    def serve(listener: Listener) -> None:
        with contextlib.suppress(EOFError, OSError), listener.accept() as rank:  # The launcher reports a rank's death.
            while (result := rank.recv()) is not None:
                failure = None
                with turn:
                    if stopped.is_set():
                        continue  # Without an answer, the rank waits until the launcher ends it.
                    try:
                        take(result)
                    except Exception as error:
                        failure = error
                        stopped.set()
                rank.send(failure)
            finished.wait()  # Here, because the process group gives up on a rank that is two hours behind.
            rank.send(None)

    with tempfile.TemporaryDirectory() as folder, Listener(str(Path(folder, "results")), backlog=count) as listener:
        for _ in range(count):
            threading.Thread(target=serve, args=(listener,), daemon=True).start()
        try:
            run_on_ranks(count, _caption_share, model, task, listener.address)
        finally:
            with turn:
                stopped.set()


def _caption_share(model: Model, task: Task, address: str) -> None:
    videos = task.videos[ranks.rank() :: ranks.world_size()]
    with Client(address) as writer:

        def hand_over(result: Made | Skipped | None) -> None:
            writer.send(result)
            if (failure := writer.recv()) is not None:
                raise failure

        with contextlib.closing(
            results(model, replace(task, videos=videos, budgeted=task.budgeted or task.videos))
        ) as coming:
            for result in coming:
                hand_over(result)
        hand_over(None)
