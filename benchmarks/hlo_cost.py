"""Estimates a compiled GPU program's cost from its HLO text. Nothing here is a measurement."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# An H100 SXM: a device-to-device copy (bytes read plus written), and a large matrix product.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = {"bf16": 800e12, "f32": 60e12}

_NON_KERNEL_OPCODES = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_ALL_REDUCE_OPCODES = ("all-reduce", "all-reduce-start")
_COMPUTATION_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$")


class Instruction(NamedTuple):
    """An HLO instruction. `shapes` has the dtype and the dimensions of each result."""

    shapes: list[tuple[str, list[int]]]
    opcode: str
    operands: list[str]
    attributes: str


class Kernel(NamedTuple):
    """An instruction of the entry computation that launches work on the device.

    Attributes:
        description: Its HLO name, its first result's shape, and the JAX operation that it is from.
        bytes_moved: The sizes of all its operands and results, even of an operand that it slices.
        seconds: The longer of its memory traffic and its arithmetic, at the peak rates.
        is_all_reduce: Whether it starts an all-reduce.
    """

    description: str
    bytes_moved: int
    seconds: float
    is_all_reduce: bool


Computation = dict[str, Instruction]


def list_kernels(hlo_text: str) -> Iterator[Kernel]:
    """Yields the kernels of a compiled module.

    Caches, launches, the interconnect and the arithmetic of library calls are not modelled.
    """
    computations = parse_computations(hlo_text)
    entry = computations["ENTRY"]
    for name, instruction in entry.items():
        if instruction.opcode in _NON_KERNEL_OPCODES:
            continue
        operands = [entry[operand] for operand in set(instruction.operands)]
        byte_count = sum(map(_count_bytes, [instruction, *operands]))
        callee = re.search(r"calls=%([^\s,]+)", instruction.attributes)
        compute_seconds = _estimate_compute_seconds(computations[callee[1]]) if callee else 0
        source = re.search(r'op_name="([^"]*)', instruction.attributes)
        yield Kernel(
            f"{name} {instruction.shapes[:1]} {source[1][-80:] if source else ''}",
            byte_count,
            max(byte_count / BYTES_PER_SECOND, compute_seconds),
            instruction.opcode in _ALL_REDUCE_OPCODES,
        )


def parse_computations(hlo_text: str) -> dict[str, Computation]:
    """Returns each computation's instructions by name. The entry computation is named "ENTRY"."""
    computations: dict[str, Computation] = {}
    for line in hlo_text.splitlines():
        if header := _COMPUTATION_HEADER.match(line):
            computation = computations.setdefault("ENTRY" if header[1] else header[2], {})
        elif match := _INSTRUCTION.match(line):
            shapes = [
                (dtype, [int(size) for size in sizes.split(",") if size])
                for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", match[2])
            ]
            operands = re.findall(r"%([^\s,)]+)", match[4])
            computation[match[1]] = Instruction(shapes, match[3], operands, match[5])
    return computations


def _count_bytes(instruction: Instruction) -> int:
    def get_item_size(dtype: str) -> int:
        bits = re.search(r"\d+", dtype)
        return math.ceil(int(bits[0]) / 8) if bits else 1  # `pred` has no width in its name

    return sum(get_item_size(dtype) * math.prod(sizes) for dtype, sizes in instruction.shapes)


def _estimate_compute_seconds(computation: Computation) -> float:
    """Returns the time of a fusion's convolutions and dot products at the peak rate."""
    seconds = 0.0
    for instruction in computation.values():
        if instruction.opcode not in ("convolution", "dot"):
            continue
        dtype, sizes = computation[instruction.operands[1]].shapes[0]
        attributes = instruction.attributes
        if instruction.opcode == "dot":
            axes = "".join(re.findall(r"rhs_contracting_dims=\{([\d,]*)", attributes))
            depth: float = math.prod(sizes[int(axis)] for axis in axes.split(",") if axis)
        else:
            (labels,) = re.findall(r"dim_labels=\w+_(\w+)->", attributes)
            dilation = "".join(re.findall(r"lhs_dilate=([\dx]+)", attributes)) or "1"
            depth = math.prod(sizes) / sizes[labels.index("o")]
            depth /= math.prod(map(int, dilation.split("x")))
        flop_count = 2 * depth * math.prod(instruction.shapes[0][1])
        seconds += flop_count / FLOPS_PER_SECOND.get(dtype, FLOPS_PER_SECOND["f32"])
    return seconds
