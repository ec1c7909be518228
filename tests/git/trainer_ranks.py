"""One of two ranks. It checks that a resumed `Trainer` run ends as an unbroken one."""

import sys
from pathlib import Path

import torch
from transformers import GitForCausalLM

from mams_core import MamsConfig
from mams_patches import git, ranks
from support.trainer_runs import check_resuming, with_lora

ranks.start_process_group()
plain, out = sys.argv[1], Path(sys.argv[2])
rows = torch.load(out / "rows.pt")
options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
learned = MamsConfig.for_method("mams-learned")
check_resuming(lambda: git.attach(GitForCausalLM.from_pretrained(plain)), out / "whole", rows, **options)
check_resuming(
    lambda: git.attach(with_lora(GitForCausalLM.from_pretrained(plain), target_modules=["query"]), learned),
    out / "lora",
    rows,
    **options,
)
