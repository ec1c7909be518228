"""Processes forked from one that has imported the libraries, which saves each of them some six seconds.

That server has imported no model of ours and nothing of upstream's, and it has run nothing.
"""

import itertools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from multiprocessing import context, forkserver, reduction, util
from pathlib import Path
from unittest import mock

_LIBRARIES = [
    *("torch._dynamo", "torch.utils.tensorboard", "transformers.modeling_utils", "transformers.generation.utils"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto", "peft"),
    *("deepspeed", "fairscale", "av", "cv2", "pandas", "pydantic.main", "typer", "pytest"),
]


class Forked(context.ForkServerProcess):
    """It inherits the environment and the output of the moment, and has its own random state, as if spawned."""

    def __init__(self, *arguments, env=None, outputs=(1, 2), **options):
        super().__init__(*arguments, **options)
        self.env, self.outputs = env, outputs

    def __getstate__(self):
        return vars(self) | {"env": dict(self.env or os.environ), "outputs": list(map(reduction.DupFd, self.outputs))}

    def run(self):
        import numpy
        import torch

        os.environ.clear()
        os.environ.update(self.env)
        for number, output in enumerate(self.outputs, 1):
            os.dup2(output.detach(), number)
        torch.seed()
        numpy.random.seed()
        super().run()


class _Forking(context.ForkServerContext):
    Process = Forked


@contextmanager
def forking_instead_of_spawning():
    """For ranks and jobs. The server starts when it is first needed, without what that test did to the environment."""
    get_context, environment = multiprocessing.get_context, dict(os.environ)

    def choose(method=None):
        if method not in ("spawn", "forkserver"):
            return get_context(method)
        forkserver.set_forkserver_preload(_LIBRARIES)
        with mock.patch.dict(os.environ, environment, clear=True):
            forkserver.ensure_running()
        return _Forking() if method == "spawn" else get_context(method)

    with mock.patch.object(multiprocessing, "get_context", choose):
        yield


def start_python(*arguments, stdout, stderr=None, cwd=".", env=None, spawns=True):
    """`python SCRIPT ...` or `python -m MODULE ...` in a process group of its own.

    Unless it `spawns` them, its ranks and jobs are forked too, and are the children of its only child.
    """
    multiprocessing.get_context("forkserver")  # which starts the server
    outputs = (stdout.fileno(), (stderr or stdout).fileno())
    process = Forked(target=_python, args=(list(map(str, arguments)), cwd, spawns), env=env, outputs=outputs)
    process.start()
    return process


def exit_code(process, seconds=900):
    process.join(seconds)
    status = process.exitcode
    process.kill()
    return status


def run_python(*arguments, **options):
    """Its output goes to files, and not to pipes, which orphaned workers would hold open."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        status = exit_code(start_python(*arguments, stdout=stdout, stderr=stderr, **options))
        for file in (stdout, stderr):
            file.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def _python(arguments, cwd, spawns):
    os.setsid()
    os.chdir(cwd)
    if not spawns:
        with mock.patch.object(util, "spawnv_passfds", _fork_server):
            forkserver.ensure_running()
    with nullcontext() if spawns else forking_instead_of_spawning():
        _run_as_main(arguments)


def _fork_server(python, arguments, kept):
    """Runs `python -c CODE` in a fork of this process, with only the `kept` files open."""
    if pid := os.fork():
        return pid
    try:
        for below, above in itertools.pairwise([2, *sorted(kept), 1024]):
            os.closerange(below + 1, above)
        exec(arguments[-1], {})
    finally:
        os._exit(0)


def _run_as_main(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
