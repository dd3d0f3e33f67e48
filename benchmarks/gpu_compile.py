"""Compiles the training and ranking programs for H100 GPUs, on a machine that needs none.

python -m benchmarks.gpu_compile --config=ncaa [--config.KEY=VALUE] [--devices=8] [--output=F.json]
python -m benchmarks.gpu_compile --model=bodies

Every value is for one GPU, and is the compiler's estimate, not a measurement. It needs Linux,
Python 3.12 or newer, and `pip install ".[cuda13]"`.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from absl import flags
from jax.experimental import topologies

from benchmarks import hlo_cost, programs
from benchmarks.programs import Program
from data_pipelines.errors import UserError
from data_pipelines.utils import files
from point_jax.cli import runner
from point_jax.cli.config_flags import ConfigFlags
from point_jax.config import ModelSettings, get_method_sections
from point_jax.models import attention
from point_jax.rankers.point_settings import choose_chunk, parse_architecture
from point_jax.runtime import devices
from point_jax.store.loading import has_custom_modules, load_model_info
from point_jax.training import fine_tuning

FLAGS = flags.FlagValues()
flags.DEFINE_integer("devices", 1, "The number of GPUs that share the batch.", 1, 1024, FLAGS)
flags.DEFINE_string("model", None, "A model to compile with its detector, for ranking.", FLAGS)
flags.DEFINE_list("programs", None, "The programs to compile. The default is all.", FLAGS)
flags.DEFINE_integer(
    "people",
    32,
    "The maximum person count of a training image, if data.people is 0.",
    1,
    None,
    FLAGS,
)
flags.DEFINE_float("memory_gb", 85, "Each GPU's memory, to check the fit against.", 1, None, FLAGS)
flags.DEFINE_integer("top", 0, "The number of slowest kernels to list.", 0, None, FLAGS)
flags.DEFINE_string("output", None, "A JSON file for each program's statistics.", FLAGS)
CONFIG = ConfigFlags(FLAGS, get_method_sections("point"))

_USABLE_MEMORY_FRACTION = 0.75  # the default of XLA_PYTHON_CLIENT_MEM_FRACTION
# The H100 SXM's published limits, in the text format of XLA's GpuTargetConfigProto.
_H100_CONFIG = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 14 } runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""

ProgramStats = dict[str, Any]


def main() -> None:
    if bool(FLAGS.config) == bool(FLAGS.model):
        raise UserError("Give either --config or --model.")
    output_path = FLAGS.output and files.resolve_local_output_path(FLAGS.output, "output")
    gpus = get_h100_devices(FLAGS.devices)
    usable_bytes = int(_USABLE_MEMORY_FRACTION * FLAGS.memory_gb * 1e9)
    builders = dict(_list_program_builders(gpus, devices.fit_batch_size(usable_bytes)))
    if unknown := set(FLAGS.programs or ()) - builders.keys():
        raise UserError(f"--programs has {min(unknown)!r}; choose from {', '.join(builders)}.")

    print(f"Estimates for each of {len(gpus)} H100 GPUs, from JAX {jax.__version__}'s compiler.\n")
    print("| Program | Input | Kernels | All-reduces | GB moved | Roofline, ms | Memory, GB |")
    print("|---|---|---|---|---|---|---|", flush=True)
    results, notes = {}, []
    for name in FLAGS.programs or builders:
        program = builders[name]()
        lowered = program.lower_program()
        compiled = lowered.compile()
        kernels = list(hlo_cost.list_kernels(compiled.as_text() or ""))
        stats = results[name] = _summarize_program(compiled, kernels)
        stats |= {"input": program.description, "fits": stats["memory_bytes"] <= usable_bytes}
        print(_format_row(name, stats), flush=True)
        if program.has_attention:
            plain_shapes, fused_shapes = map(
                list_attention_shapes, (lowered, _lower_fused(builders[name]))
            )
            stats |= {"attention": "plain", "attention_matrices_on_gpu": fused_shapes}
            notes.append(
                f"`{name}` is compiled with plain attention, whose matrices are "
                f"{', '.join(plain_shapes)}. Lowered as a GPU runs it, it writes "
                f"{', '.join(fused_shapes) or 'none'}."
            )
        for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)[: FLAGS.top]:
            notes.append(f"`{name}`: {kernel.seconds * 1e3:.3f} ms, {kernel.description}")
        if output_path:
            files.write_json(output_path, results)
    print("", *notes, _describe_fit(results, usable_bytes), sep="\n")


def get_h100_devices(device_count: int) -> tuple[Any, ...]:
    """Returns compile-only devices. It must be called before JAX initializes a backend."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # which needs a driver
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)  # for a config that counts the devices
    try:
        jax.devices()  # registers the plugins
        description = topologies.get_topology_desc(
            platform="cuda", target_config=_H100_CONFIG, topology=f"1x1x{device_count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"JAX's CUDA compiler is not available ({error}). On Linux with Python 3.12 or newer, "
            'run `pip install ".[cuda13]"`.'
        ) from None
    return tuple(description.devices)


def _list_program_builders(
    gpus: tuple[Any, ...], batch_size: int
) -> Iterator[tuple[str, Callable[[], Program]]]:
    if FLAGS.config:
        config, _ = fine_tuning.inherit_from_parent(CONFIG.build_config(), "body", Path(os.devnull))
        architecture, chunk = ModelSettings(**config.model), config.eval.chunk
        person_count = config.data.people or FLAGS.people
        yield "train_step", lambda: programs.build_train_program(config, "gpu", gpus, person_count)
    else:
        info = load_model_info(FLAGS.model)
        if info.method != "point" or has_custom_modules(FLAGS.model) or CONFIG.get_overrides():
            raise UserError("--model takes a built-in POINT model, without --config.* flags.")
        architecture = parse_architecture(info.settings)
        chunk = choose_chunk(architecture, info.settings["chunk"], batch_size)
        if info.box_kind == "body":
            yield (
                "detect",
                lambda: programs.build_detect_program(
                    architecture.detector, "gpu", gpus, batch_size
                ),
            )
        else:
            print("The face detector runs on the host, in OpenCV.", file=sys.stderr)
    yield "encode", lambda: programs.build_encode_program(architecture, "gpu", gpus, chunk)
    yield "relate", lambda: programs.build_relate_program(architecture, "gpu", gpus)


def _summarize_program(
    compiled: jax.stages.Compiled, kernels: list[hlo_cost.Kernel]
) -> ProgramStats:
    memory: Any = compiled.memory_analysis()
    buffer_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return {
        "kernel_count": len(kernels),
        "all_reduce_count": sum(kernel.is_all_reduce for kernel in kernels),
        "bytes_moved": sum(kernel.bytes_moved for kernel in kernels),
        "roofline_seconds": sum(kernel.seconds for kernel in kernels),
        "memory_bytes": buffer_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes,
    }


def _format_row(name: str, stats: ProgramStats) -> str:
    return (
        f"| `{name}` | {stats['input']} | {stats['kernel_count']:,} | "
        f"{stats['all_reduce_count']} | {stats['bytes_moved'] / 1e9:.1f} | "
        f"{stats['roofline_seconds'] * 1e3:.2f} | {stats['memory_bytes'] / 1e9:.2f} |"
    )


def _lower_fused(build_program: Callable[[], Program]) -> jax.stages.Lowered:
    """Lowers the program with cuDNN's attention, whose checks and compilation need a device."""
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    with (
        mock.patch.object(attention, "_verify_fused_attention", return_value=True),
        mock.patch(f"{cudnn}.check_cudnn_version", return_value=91400),
    ):
        return build_program().lower_program()


def list_attention_shapes(lowered: jax.stages.Lowered) -> list[str]:
    """Returns the shapes of the products of several queries with their keys, in every head."""
    pattern = r"\[0, 1\], contracting_dims = \[3\] x \[3\].*-> tensor<(\S+)>"
    shapes = {tuple(text.split("x")[:-1]) for text in re.findall(pattern, lowered.as_text())}
    return sorted("×".join(shape) for shape in shapes if shape[2] != "1")


def _describe_fit(results: dict[str, ProgramStats], usable_bytes: int) -> str:
    limit = f"the {usable_bytes / 1e9:.0f} GB that JAX uses of a GPU of {FLAGS.memory_gb:g} GB"
    too_large = [name for name, stats in results.items() if not stats["fits"]]
    if not too_large:
        return f"Each program fits in {limit}."
    setting = "train.batch_size" if "train_step" in too_large else "eval.chunk"
    return f"{', '.join(too_large)} does not fit in {limit}; lower --config.{setting}."


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
