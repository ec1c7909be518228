"""Upstream's schedule counts micro-batches. Under `mams train`, it counts as upstream's own command does.

That command accumulates twice. So an update gets the same rate whatever the ranks and the accumulation are.
"""

BATCHES_PER_UPDATE = 2
_DIP_EVERY = 100


def schedule_position(update: int, per_epoch: int, warmup_steps: int, *, dips: bool) -> int:
    """What upstream's loop last gave its scheduler before the update that follows `update` earlier ones."""
    batch = update * BATCHES_PER_UPDATE
    hundreds, rest = divmod(batch, _DIP_EVERY)
    is_dip = dips and update < per_epoch and not rest and hundreds <= warmup_steps * BATCHES_PER_UPDATE
    return hundreds if is_dip else batch
