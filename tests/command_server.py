"""Runs commands in processes that fork from a server, which imports the libraries only once."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

# Importing these starts no thread and no JAX backend, so forking afterwards is safe.
_PRELOADED_MODULES = [
    *("command_server", "pytest", "jax", "flax.linen", "optax", "orbax.checkpoint", "grain"),
    *("tensorflow_datasets.core", "tensorboardX", "matplotlib.figure", "scipy.optimize", "cv2"),
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_PRELOADED_MODULES)


def run_command(command, *flags, cwd=None, env=os.environ, preexec_fn=None):
    """Runs `python -m point_jax.<command>`, and returns what `subprocess.run` would."""
    arguments = [f"point_jax.{command}", *map(str, flags)]
    with tempfile.TemporaryDirectory() as directory:
        output_files = [Path(directory, name) for name in ("stdout", "stderr")]
        state = (cwd or Path.cwd(), dict(env), output_files, preexec_fn)
        process = _CONTEXT.Process(target=_run_module, args=(arguments, *state))
        process.start()
        process.join()
        outputs = [file.read_text() for file in output_files]
    return subprocess.CompletedProcess(arguments, process.exitcode, *outputs)


def _run_module(arguments, cwd, environment, output_files, preexec_fn):
    for descriptor, file in enumerate(output_files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if preexec_fn:
        preexec_fn()
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
