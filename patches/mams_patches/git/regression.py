"""Records GIT for `mams regress`: our loss and cached search, or transformers' `forward` and uncached `generate`."""

from typing import Any

import torch

from mams_patches.git.adapter import IGNORED
from mams_patches.git.backbone import BACKBONE
from mams_patches.models.weights import load_exactly
from mams_patches.upstream.recording import Recording, Regression, Trial


def record(trial: Trial, recording: Recording) -> None:
    with BACKBONE.open(trial.run, None) as captioner:
        model: Any = captioner.model.eval()  # The two would draw their dropout in another order.
        load_exactly(model, trial.weights)
        loaded = next(iter(captioner.load(trial.clips, with_captions=True)))
        if trial.is_ours:
            loss = captioner.loss(loaded)
            recording.captions = [row["caption"] for row in captioner.predict(trial.clips)]
        else:
            ids, mask = (loaded[name].to(model.device) for name in ("input_ids", "attention_mask"))
            labels = ids.masked_fill(mask == 0, IGNORED)
            loss = model(input_ids=ids, attention_mask=mask, pixel_values=captioner._pixels(loaded), labels=labels).loss
            for videos in captioner.load(trial.clips):
                with torch.no_grad():
                    options = {**captioner.adapter.options, "use_cache": False}
                    found = model.generate(pixel_values=captioner._pixels(videos), **options)
                recording.captions += [captioner.text(caption[None]) for caption in found]
        loss.backward()
        recording.losses.append(loss.item())
        recording.note_gradients(model)


REGRESSION = Regression(record, reference="transformers", has_fast_decoder=False)
