"""Fine-tune SmolVLM with LoRA and MAMS under transformers' `Trainer`. Run it again to resume.

python examples/train_with_trainer.py data/mine.jsonl runs/trainer
"""

from pathlib import Path

import typer
from peft import LoraConfig, get_peft_model
from transformers import SmolVLMForConditionalGeneration, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from mams_core import MamsConfig
from mams_patches import smolvlm
from mams_patches.data.manifest import read_manifest


def main(
    manifest: Path,
    out: Path,
    model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    glance: str = "facebook/dinov2-small",
    epochs: int = 1,
) -> None:
    """Train on the train split of MANIFEST, keep the epoch that is best on val, and caption a val clip."""
    rows: dict[str | None, list[dict[str, object]]] = {"train": [], "val": [], "test": []}
    for clip in read_manifest(manifest):
        rows[clip.split].append({"video": clip.video, "captions": clip.captions, "start": clip.start, "end": clip.end})

    set_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=r".*text_model.*_proj")
    tuned = get_peft_model(SmolVLMForConditionalGeneration.from_pretrained(model), lora)
    config = MamsConfig.for_method("mams-learned", learn_from="glance", within_weight=0, cross_weight=0)
    smolvlm.attach(tuned, config, glance=glance)  # before the Trainer is made
    collator = smolvlm.Collator(tuned)

    arguments = TrainingArguments(
        str(out),
        num_train_epochs=epochs,
        learning_rate=3e-4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        logging_first_step=True,
        logging_steps=10,
        report_to="tensorboard",
    )
    trainer = Trainer(tuned, arguments, collator, train_dataset=rows["train"], eval_dataset=rows["val"])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
    trainer.save_model(str(out / "best"))

    best = smolvlm.load(out / "best")
    ids, routes = best.generate(**collator(rows["val"][:1]), return_routes=True)
    print(f"{routes[0].module} module, frames {routes[0].frames}: {collator.decode(ids)[0]}")


if __name__ == "__main__":
    typer.run(main)
