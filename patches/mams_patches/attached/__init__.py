"""MAMS on a transformers model that the user already has: attaching it, its folder, PEFT and `Trainer`.

Nothing here imports PEFT or `Trainer` before the user's program has, since each takes seconds.
"""
