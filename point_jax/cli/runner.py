"""Runs a command: parses its flags, joins its job, and reports errors without a traceback."""

import contextlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import absl.logging
from absl import flags
from tqdm import tqdm

from data_pipelines.errors import StoppedBySignal, UserError

DATA_HELP = 'The dataset\'s directory or annotation file, or "scenes".'
MODEL_HELP = (
    "bodies, faces, a model's or run's directory, hf://user/name, or a rule such as max_scale."
)
DETECTOR_HELP = (
    "A local copy of a detector's weights: YuNet's .onnx file, or DETR's file or directory."
)
CONFIG_HELP = "For a model with custom modules, the config that it was trained with."
_CONNECTION_LOST_HINT = (
    "If another process failed first, its log has the cause. The same command resumes."
)
_JOB_FLAGS = ("coordinator", "processes", "process_id")
# Flags that may differ between processes, as each may have the data at a different path.
_PER_PROCESS_FLAGS = (
    "process_id",
    "coordinator",
    "data",
    "config.data.path",
    "config.data.workers",
)


class StderrHandler(logging.Handler):
    """Writes log records to the current `sys.stderr`, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno > logging.INFO else ""
        tqdm.write(prefix + record.getMessage(), sys.stderr)


def configure_logging() -> None:
    """Sends the messages of this project's packages to standard error, and silences absl's."""
    absl.logging.set_verbosity(absl.logging.FATAL)  # Orbax would log errors that are reported here
    for package in ("point_jax", "data_pipelines"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [StderrHandler()], False
        logger.setLevel(logging.INFO)


def run_command(
    main: Callable[..., None],
    flag_values: flags.FlagValues,
    usage: str | None,
    *,
    required: Sequence[str] = (),
    takes_paths: bool = False,
) -> NoReturn:
    """Parses the command line, calls `main`, and exits.

    Args:
        main: The command. With `takes_paths`, it gets the arguments that are not flags.
        flag_values: The command's flags, separate from those that libraries define.
        usage: The text above the flags in `--help`.
        required: The flags that must be given.
        takes_paths: Whether arguments other than flags are allowed.
    """
    is_distributed = False
    try:
        if {"-h", "-help", "--help", "--helpfull"} & set(sys.argv):
            print(format_help(flag_values, usage))
            sys.exit(0)
        paths = _parse_flags(flag_values, required, takes_paths)
        configure_logging()
        warnings.filterwarnings("ignore", module="PIL")  # warnings on metadata and on image size
        with contextlib.ExitStack() as stack:
            is_distributed = "coordinator" in flag_values and _join_job(flag_values, stack)
            main(*paths)
        sys.exit(0)
    except BrokenPipeError:  # as in `--help | head`
        os._exit(1)
    except StoppedBySignal as stop:  # raised on every process
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        exit_status, message = 130, "Interrupted."
    except (UserError, flags.Error, OSError) as error:
        exit_status, message = 1, f"Error: {error}"
    except Exception as error:
        if not is_distributed:
            raise
        exit_status, message = 1, traceback.format_exc()
        if re.search(r"Gloo|NCCL|UNAVAILABLE", str(error)):  # the traceback would not help
            message = f"Error: {error}\n{_CONNECTION_LOST_HINT}"
    print(message, file=sys.stderr, flush=True)
    if is_distributed:  # a normal exit would wait for the other processes, and could deadlock
        os._exit(exit_status)
    sys.exit(exit_status)


def define_job_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags of a multi-process job. TPU pods and Slurm need none of them."""
    group: dict[str, Any] = {"flag_values": flag_values, "module_name": "Several processes"}
    flags.DEFINE_string("coordinator", None, "The host:port of process 0.", **group)
    flags.DEFINE_integer("processes", None, "The number of processes; 1 joins no job.", **group)
    flags.DEFINE_integer("process_id", None, "The index of this process, from 0.", **group)


def get_command_arguments(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the values of the command's flags, except the job's flags and config overrides."""
    shared = (*_JOB_FLAGS, "config.")
    return {name: flag_values[name].value for name in flag_values if not name.startswith(shared)}


def _parse_flags(
    flag_values: flags.FlagValues, required: Sequence[str], takes_paths: bool
) -> list[str]:
    _, *positional = flag_values(sys.argv)
    if positional and not takes_paths:
        raise UserError(f"{positional[0]!r} is not a flag; write flags as --name=value.")
    for name in flag_values:
        flag = flag_values[name]
        # A later --config.KEY overrides an earlier one, as it does the config file.
        is_repeatable = isinstance(flag, flags.MultiFlag) or name.startswith("config.")
        if flag.present > 1 and not (is_repeatable or flag.boolean):
            raise UserError(f"--{name} is given {flag.present} times; give it once.")
    for name in required:
        if not flag_values[name].value:
            raise UserError(f"This command needs --{name}. {flag_values[name].help}")
    return positional


def format_help(flag_values: flags.FlagValues, usage: str | None) -> str:
    groups = flag_values.flags_by_module_dict()
    command_group = next(iter(groups))
    sections = [flag_values.module_help(group) for group in groups]
    sections[0] = sections[0].replace(f"{command_group}:", "Flags:", 1)
    return "\n".join([(usage or "").rstrip(), *sections])


def _join_job(flag_values: flags.FlagValues, stack: contextlib.ExitStack) -> bool:
    """Joins any multi-process job, and returns whether there is one. Only the leader has output."""
    from point_jax.runtime import distributed  # late, as it imports JAX

    distributed.initialize_job(
        flag_values.coordinator, flag_values.processes, flag_values.process_id
    )
    local_values = {
        name: flag_values[name].value for name in flag_values if name not in _PER_PROCESS_FLAGS
    }
    for remote_values in distributed.all_gather(local_values):
        differing = [name for name in local_values if remote_values[name] != local_values[name]]
        if differing:
            raise UserError(
                f"The processes of this job differ in --{differing[0]}. Give all the same flags "
                "or, to run them independently, --processes=1."
            )
    if not distributed.is_leader():  # it reports only its own errors
        null_stream = stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        stack.enter_context(contextlib.redirect_stdout(null_stream))
        stack.enter_context(contextlib.redirect_stderr(null_stream))
    return distributed.get_process_count() > 1
