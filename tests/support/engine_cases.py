"""A few steps of a backbone's real training loop under one engine, with the routing dictated. Runs on every rank."""

import faulthandler
from dataclasses import replace

import torch

from mams_core import MamsConfig
from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate
from mams_patches.training.run_trainer import RunTrainer

SMALL, LARGE = 0, 1
# For each step, the modules of the first half of the batch and of the second, in turn along its videos.
ROUTES = [([SMALL], [LARGE]), ([LARGE], [SMALL, LARGE]), ([LARGE, SMALL], [SMALL])]


class DictatedTrainer(RunTrainer):
    use_sgd = with_fix = True

    def engage(self, captioner, optimizer, *rest, **options):
        model, self.rates = captioner.model, []
        self.before = {name: each.detach().clone() for name, each in model.named_parameters()}
        self.hooks.wrap(model.mams, "_assign", self.assign)
        model.mams.register_forward_pre_hook(self.seed_noise)
        if not self.with_fix:
            self.hooks.replace(model.mams, "_anchor", lambda: lambda loss: loss)
        if self.use_sgd:
            optimizer = torch.optim.SGD([{"params": group["params"]} for group in optimizer.param_groups], lr=0.1)
        if self.settings.precision == "fp16":
            self.start_with_a_low_loss_scale()
        return super().engage(captioner, optimizer, *rest, **options)

    def start_with_a_low_loss_scale(self):
        """So that no step is skipped, and the steps are those of fp32."""
        import deepspeed

        def initialize(original, config, **rest):
            return original(config=config | {"fp16": config["fp16"] | {"initial_scale_power": 10}}, **rest)

        self.hooks.wrap(deepspeed, "initialize", initialize)
        self.hooks.wrap(torch, "GradScaler", lambda original, *given, **rest: original(*given, 2.0**10, **rest))

    @property
    def half(self):
        """Of the global batch: a rank's, or a micro-batch's."""
        return ranks.rank() + self.micro_batch % self.accumulation

    def seed_noise(self, mams, inputs):
        mams.noise.manual_seed(2 * self.update + self.half)

    def assign(self, original, survey):
        chosen, _ = original(survey)
        pattern = ROUTES[self.update % len(ROUTES)][self.half]
        chosen = chosen.new_tensor([pattern[row % len(pattern)] for row in range(len(chosen))])
        return chosen, torch.nn.functional.one_hot(chosen, 2).bool()

    def _note_step(self):
        super()._note_step()
        groups = self.engine.optimizer.param_groups
        self.rates.append([{key: value for key, value in group.items() if key != "params"} for group in groups])

    def _save(self):
        with self.between_steps():
            calibrate(self.captioner, self.train_clips, 8)


def run_case(run, clips, checkout, settings, use_sgd=True, with_fix=True, glances=False):
    backbone, run = load_backbone(run.backbone), replace(run, settings=run.settings | settings)
    if glances:
        run = replace(run, method="mams-glance", mams=MamsConfig.for_method("mams-glance"))
    trainer = DictatedTrainer(run, backbone.settings(run), clips, [])
    trainer.use_sgd, trainer.with_fix = use_sgd, with_fix
    with Hooks() as trainer.hooks, trainer.in_charge():
        backbone.train(run, clips, checkout, trainer)
    model = trainer.captioner.model
    return {
        "update": torch.cat(
            [
                (each.detach().float() - trainer.before[name].to(each.dtype)).flatten()
                for name, each in model.named_parameters()
            ]
        ),
        "rates": trainer.rates,
        "last_step": trainer.engine.last_step,
        "margins": ranks.gather(torch.cat([model.mams.recent.values, model.mams.calibration.values])),
    }


def run_cases(run, clips, checkout, cases, folder):
    """Saves each result at once, because a case without the fix can abort the process or hang it."""
    for name, case in cases.items():
        if not case.get("with_fix", True):
            faulthandler.dump_traceback_later(90, exit=True)
        result = run_case(run, clips, checkout, **case)
        faulthandler.cancel_dump_traceback_later()
        if ranks.rank() == 0:
            torch.save(result, folder / name)
        ranks.gather(None)
