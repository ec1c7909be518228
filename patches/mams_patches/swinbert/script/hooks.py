"""Wrappers for the functions that both of upstream's scripts have. Each is named after the one that it wraps."""

from pathlib import Path
from typing import Any

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.injection import flags
from mams_patches.injection.script import Original, run_main
from mams_patches.models.captioner import attach_mams
from mams_patches.swinbert import encoders, options, videos
from mams_patches.swinbert.captioner import SwinBertCaptioner
from mams_patches.swinbert.checkpoint import CheckpointWatch


class ScriptHooks:
    """All that the inference script needs."""

    captioner: SwinBertCaptioner

    def __init__(self, hooks: Hooks, script: dict[str, Any]) -> None:
        self.hooks, self.script = hooks, script
        self.checkout = Path(script["pythonpath"])
        hooks.replace(script["logger"], "handlers", list(script["logger"].handlers))
        hooks.replace(script["logger"], "disabled", script["logger"].disabled)
        for name in ("dist_init", "check_arguments", "get_swin_model", "get_bert_model", "VideoTransformer", "main"):
            hooks.wrap(script, name, getattr(self, name))
        hooks.wrap(script, "reload_pretrained_swin", self.get_swin_model)
        hooks.wrap(script, "update_existing_config_for_inference", options.evaluation_arguments)
        for name in ("get_custom_args", "main"):
            hooks.wrap(script, name, run_main)
        self.wrap_task()

    def wrap_task(self) -> None:
        self.hooks.replace(self.script, "extract_frames_from_video_path", videos.extract_frames)
        self.hooks.wrap(self.script, "inference", self.inference)

    def attach(self, model: Any) -> None:
        """Called once upstream has built `model` and loaded what it wanted."""
        # Upstream has put --pretrained_checkpoint here, where a later evaluation would look for BERT's configuration.
        self.args.model_name_or_path = self.bert_folder
        self.captioner = SwinBertCaptioner(self.hooks, model, self.tokenizer, self.args)
        self.captioner.fast = self.args.mams_decoder == "fast"
        self.watch.finish(lambda: attach_mams(model, self.captioner.adapter, self.config, self.args.seed))

    def main(self, original: Original, args: Any) -> None:
        try:
            original(args)
        except UserError as error:
            if "DataLoader worker" not in str(error):
                raise
            # torch puts the worker's traceback before the message.
            raise UserError(str(error).splitlines()[-1].partition(": ")[2]) from None

    def dist_init(self, original: Original, args: Any) -> None:
        ranks.start_process_group()
        original(args)
        args.num_gpus = ranks.world_size()  # Upstream counts visible GPUs, in use or not, and finds none on a CPU.
        if args.device.type == "cuda":
            args.device = ranks.device()

    def check_arguments(self, original: Original, args: Any) -> None:
        options.check_arguments(args, self.checkout)
        self.args, self.config = args, flags.config_from(args)
        self.bert_folder, typed_folder = args.model_name_or_path, args.output_dir
        original(args)
        args.output_dir = typed_folder  # Upstream turns its spaces into underscores.

    def get_swin_model(self, original: Original, *arguments: Any) -> Any:
        with encoders.building_swin(self.args, self.checkout):
            return original(*arguments)

    def get_bert_model(self, original: Original, args: Any) -> Any:
        with encoders.building_bert(args):
            bert, config, self.tokenizer = original(args)
        return bert, config, self.tokenizer

    def VideoTransformer(self, original: Original, args: Any, *parts: Any) -> Any:
        model = original(args, *parts)
        self.watch = self.hooks.enter_context(CheckpointWatch(self.script, model, args))
        return model

    def inference(self, original: Original, args: Any, video: str, *rest: Any) -> None:
        if video == "None":  # upstream's default
            raise UserError("there is no video to caption; give one as --test_video_fname")
        original(args, video, *rest)
