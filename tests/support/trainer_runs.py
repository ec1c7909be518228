"""Short runs of transformers' own `Trainer`, which is told nothing about MAMS."""

import peft
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


class FirstIsBest(Trainer):
    def evaluate(self, *args, **options):
        return super().evaluate(*args, **options) | {"eval_step": self.state.global_step}


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, **options))


def trainer_for(model, out, rows, collator=None, kind=Trainer, callbacks=None, **changes):
    """Four updates in two epochs on the first six `rows`. The others are for evaluation."""
    settings = {"max_steps": 4, "per_device_train_batch_size": 3, "learning_rate": 0.01, "use_cpu": True}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    arguments = TrainingArguments(str(out), **settings | changes)
    return kind(model, arguments, collator, rows[:6], rows[6:], callbacks=callbacks)


def snapshot(model):
    state = {name: each.clone() for name, each in model.state_dict().items()}
    return state | {"noise": model.mams.noise.get_state()}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def check_resuming(build, out, rows, collator=None, **changes):
    """Returns the resumed model. It stops within an epoch, at a step where the unbroken run does not save."""
    unbroken, start = build(), snapshot(build())
    trainer_for(unbroken, out / "unbroken", rows, collator, **changes).train()
    stopped = trainer_for(build(), out / "broken", rows, collator, callbacks=[StopAt(3)], **changes)
    stopped.train()
    stopped.accelerator.wait_for_everyone()
    resumed = build()
    trainer_for(resumed, out / "broken", rows, collator, **changes).train(resume_from_checkpoint=True)

    end = snapshot(unbroken)
    assert_same(snapshot(resumed), end)
    changed = [name for name in end if not torch.equal(end[name], start[name])]
    parts = ["noise", "mams.small.", "mams.calibration", "mams.routers." if unbroken.mams.routers else "mams.recent"]
    assert all(any(part in name for name in changed) for part in parts)
    return resumed


def check_best_model(build, out, rows, collator=None):
    model, seen = build(), []

    class Watch(TrainerCallback):
        def on_save(self, *args, **others):
            seen.append(snapshot(model))

    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer_for(model, out, rows, collator, FirstIsBest, [Watch()], **best, **each_epoch).train()
    first, last = seen
    assert any("mams.small." in name and not torch.equal(first[name], last[name]) for name in first)
    assert_same(snapshot(model), first)
