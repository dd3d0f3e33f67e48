"""Translates a traced JAX function into ONNX, with a rule for each primitive that the models use.

jax2onnx would do this, but no release of it supports both the required JAX and Orbax versions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn

from point_jax.exporting.onnx_graph import Graph, Value

TranslationRule = Callable[..., Value | list[Value]]

_DIRECT_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "and", "ceil", "cos", "div", "erf", "exp")},
    **{name: name.title() for name in ("floor", "log", "max", "min", "mul", "neg", "not", "or")},
    **{name: name.title() for name in ("pow", "sign", "sin", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "max", "min", "prod")}
# Jitted functions for which a runtime has one fast operator.
_FUNCTIONS = {"relu": "Relu", "compute_row_softmax": "Softmax"}
_RULES: dict[str, TranslationRule] = {}


def to_onnx(
    function: Callable[[Any], Mapping[str, Any]], inputs: Mapping[str, jax.ShapeDtypeStruct]
) -> onnx.ModelProto:
    """Translates a function from named arrays to named arrays.

    Raises:
        NotImplementedError: It uses something that has no rule here, which the message names.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    graph = Graph(inputs)
    # JAX flattens a dict in the sorted order of its keys.
    results = _inline_jaxpr(graph, traced, sorted(inputs))
    return graph.build_model(dict(zip(sorted(shapes), results, strict=True)), shapes)


def _inline_jaxpr(graph: Graph, traced: Any, arguments: Sequence[Value]) -> list[Value]:
    body = traced.jaxpr
    values = dict(zip(body.invars, arguments, strict=True))
    for variable, array in zip(body.constvars, traced.consts, strict=True):
        values[variable] = graph.add_constant(array, variable.aval.dtype)

    def read_value(x: Any) -> Value:
        return graph.add_constant(x.val, x.aval.dtype) if hasattr(x, "val") else values[x]

    for equation in body.eqns:
        results = _translate_equation(graph, equation, [read_value(x) for x in equation.invars])
        results = [results] if isinstance(results, str) else results
        values.update(zip(equation.outvars, results, strict=True))
    return [read_value(x) for x in body.outvars]


def _translate_equation(
    graph: Graph, equation: JaxprEqn, inputs: list[Value]
) -> Value | list[Value]:
    name, params = equation.primitive.name, equation.params
    if name in _DIRECT_OPERATORS:
        return graph.add_node(_DIRECT_OPERATORS[name], *inputs)
    if name in _REDUCTIONS:
        return graph.add_node(
            _REDUCTIONS[name], *inputs, params["axes"], keepdims=0, noop_with_empty_axes=1
        )
    if name in _RULES:
        return _RULES[name](graph, equation, *inputs, **params)
    raise NotImplementedError(f"JAX's {name}")


def _register_rule(*names: str) -> Callable[[TranslationRule], TranslationRule]:
    """Registers a rule, which gets the graph, the equation, its inputs and its parameters."""

    def register(rule: TranslationRule) -> TranslationRule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _get_operand(equation: JaxprEqn, index: int = 0) -> Any:
    return equation.invars[index].aval


def _get_result(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def _add_transpose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    is_in_order = list(order) == sorted(order)
    return x if is_in_order else graph.add_node("Transpose", x, perm=[int(axis) for axis in order])


def _add_reshape(graph: Graph, x: Value, shape: Sequence[Any]) -> Value:
    return graph.add_node("Reshape", x, shape, allowzero=1)


@_register_rule("jit")
def _translate_jit(
    graph: Graph, _: JaxprEqn, *inputs: Value, jaxpr: Any, name: str, **__: Any
) -> Any:
    if name in _FUNCTIONS:
        return graph.add_node(_FUNCTIONS[name], *inputs)
    return _inline_jaxpr(graph, jaxpr, inputs)


@_register_rule("custom_jvp_call", "custom_vjp_call")
def _translate_custom_derivative(graph: Graph, equation: JaxprEqn, *inputs: Value, **_: Any) -> Any:
    return _inline_jaxpr(graph, equation.params["call_jaxpr"], inputs)


@_register_rule("platform_index")
def _translate_platform_index(graph: Graph, _: JaxprEqn, *, platforms: Sequence[Any]) -> Value:
    return graph.add_constant(platforms.index(None), np.int32)


@_register_rule("cond")
def _translate_cond(graph: Graph, _: JaxprEqn, __: Value, *inputs: Value, **params: Any) -> Any:
    """Selects the default platform branch, as the CPU branches are tuned for XLA."""
    if not params.get("branches_platforms"):
        raise NotImplementedError("JAX's cond")
    default_branch = params["branches"][params["branches_platforms"].index(None)]
    return _inline_jaxpr(graph, default_branch, inputs)


@_register_rule("convert_element_type")
def _translate_cast(graph: Graph, equation: JaxprEqn, x: Value, **_: Any) -> Value:
    return graph.add_cast(x, _get_result(equation).dtype)


@_register_rule("dim_as_value")
def _translate_dimension(graph: Graph, equation: JaxprEqn, *, dim: Any) -> Value:
    return graph.add_cast(graph.add_node("Squeeze", [dim]), _get_result(equation).dtype)


@_register_rule("ne")
def _translate_not_equal(graph: Graph, _: JaxprEqn, x: Value, y: Value) -> Value:
    return graph.add_node("Not", graph.add_node("Equal", x, y))


@_register_rule("rem")
def _translate_remainder(graph: Graph, _: JaxprEqn, x: Value, y: Value) -> Value:
    return graph.add_node("Mod", x, y, fmod=1)


@_register_rule("rsqrt")
def _translate_rsqrt(graph: Graph, _: JaxprEqn, x: Value, **__: Any) -> Value:
    return graph.add_node("Reciprocal", graph.add_node("Sqrt", x))


@_register_rule("log1p")
def _translate_log1p(graph: Graph, equation: JaxprEqn, x: Value, **_: Any) -> Value:
    one = graph.add_constant(1, _get_result(equation).dtype)
    return graph.add_node("Log", graph.add_node("Add", x, one))


@_register_rule("integer_pow", "square")
def _translate_power(graph: Graph, equation: JaxprEqn, x: Value, *, y: int = 2) -> Value:
    return graph.add_node("Pow", x, graph.add_constant(y, _get_result(equation).dtype))


@_register_rule("select_n")
def _translate_select(
    graph: Graph, equation: JaxprEqn, condition: Value, on_false: Value, on_true: Value
) -> Value:
    if _get_result(equation).dtype != bool:
        return graph.add_node("Where", condition, on_true, on_false)
    branches = (graph.add_cast(x, "B") for x in (on_true, on_false))
    return graph.add_cast(graph.add_node("Where", condition, *branches), bool)


@_register_rule("reduce_or")
def _translate_reduce_or(
    graph: Graph, _: JaxprEqn, x: Value, *, axes: Sequence[int], **__: Any
) -> Value:
    maximum = graph.add_node("ReduceMax", graph.add_cast(x, np.int32), axes, keepdims=0)
    return graph.add_cast(maximum, bool)


@_register_rule("sort")
def _translate_sort(
    graph: Graph, equation: JaxprEqn, x: Value, *, dimension: int, **_: Any
) -> Value:
    length = _get_result(equation).shape[dimension]
    return graph.add_node("TopK", x, [length], axis=dimension, largest=0)


@_register_rule("reshape", "squeeze")
def _translate_reshape(graph: Graph, equation: JaxprEqn, x: Value, **params: Any) -> Value:
    if equation.primitive.name == "reshape":
        x = _add_transpose(graph, x, params["dimensions"] or ())
    return _add_reshape(graph, x, _get_result(equation).shape)


@_register_rule("transpose")
def _translate_transpose(
    graph: Graph, _: JaxprEqn, x: Value, *, permutation: Sequence[int]
) -> Value:
    return _add_transpose(graph, x, permutation)


@_register_rule("broadcast_in_dim")
def _translate_broadcast(graph: Graph, equation: JaxprEqn, x: Value, **params: Any) -> Value:
    sizes = dict(zip(params["broadcast_dimensions"], _get_operand(equation).shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(params["shape"])))
    x = _add_reshape(graph, x, shape)
    return x if shape == params["shape"] else graph.add_node("Expand", x, params["shape"])


@_register_rule("iota")
def _translate_iota(
    graph: Graph, _: JaxprEqn, *, shape: Any, dimension: int, dtype: Any, **__: Any
) -> Value:
    bounds = (graph.add_node("Squeeze", [size]) for size in (0, shape[dimension], 1))
    indices = graph.add_cast(graph.add_node("Range", *bounds), dtype)
    indices = _add_reshape(graph, indices, [-1] + [1] * (len(shape) - dimension - 1))
    return graph.add_node("Expand", indices, shape)


@_register_rule("tile")
def _translate_tile(graph: Graph, _: JaxprEqn, x: Value, *, reps: Sequence[int]) -> Value:
    return graph.add_node("Tile", x, reps)


@_register_rule("concatenate")
def _translate_concatenate(graph: Graph, _: JaxprEqn, *inputs: Value, dimension: int) -> Value:
    return graph.add_node("Concat", *inputs, axis=dimension)


@_register_rule("stack")
def _translate_stack(graph: Graph, _: JaxprEqn, *inputs: Value, axis: int) -> Value:
    expanded = (graph.add_node("Unsqueeze", x, [axis]) for x in inputs)
    return graph.add_node("Concat", *expanded, axis=axis)


@_register_rule("unstack")
def _translate_unstack(graph: Graph, equation: JaxprEqn, x: Value, *, axis: int) -> list[Value]:
    indices = (graph.add_constant(index, np.int64) for index in range(len(equation.outvars)))
    return [graph.add_node("Gather", x, index, axis=axis) for index in indices]


@_register_rule("split")
def _translate_split(
    graph: Graph, _: JaxprEqn, x: Value, *, sizes: Sequence[Any], axis: int
) -> list[Value]:
    ends = [sum(sizes[:count]) for count in range(len(sizes) + 1)]
    return [graph.add_node("Slice", x, [ends[i]], [ends[i + 1]], [axis]) for i in range(len(sizes))]


@_register_rule("slice")
def _translate_slice(graph: Graph, _: JaxprEqn, x: Value, **params: Any) -> Value:
    starts, ends = params["start_indices"], params["limit_indices"]
    strides = params["strides"] or [1] * len(starts)
    return graph.add_node("Slice", x, starts, ends, range(len(starts)), strides)


@_register_rule("pad")
def _translate_pad(
    graph: Graph, _: JaxprEqn, x: Value, fill_value: Value, *, padding_config: Any
) -> Value:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise NotImplementedError("padding between elements")
    return graph.add_node("Pad", x, before + after, fill_value)


@_register_rule("gather")
def _translate_gather(
    graph: Graph, equation: JaxprEqn, x: Value, starts: Value, **params: Any
) -> Value:
    """Gathers every element of each slice along the indexed axes, then restores JAX's order."""
    dimension_numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if dimension_numbers.operand_batching_dims:
        raise NotImplementedError("a batched gather")
    shape, batch = _get_operand(equation).shape, _get_operand(equation, 1).shape[:-1]
    indexed = list(dimension_numbers.start_index_map)
    order = indexed + [axis for axis in range(len(shape)) if axis not in indexed]
    x = _add_transpose(graph, x, order)

    starts = graph.add_node("Max", graph.add_cast(starts, np.int64), [0])
    starts = graph.add_node("Min", starts, [shape[axis] - sizes[axis] for axis in indexed])
    starts = _add_reshape(graph, starts, [*batch, *[1] * len(indexed), len(indexed)])
    steps = np.stack(list(np.indices([sizes[axis] for axis in indexed])), axis=-1)
    indices = graph.add_node("Add", starts, graph.add_constant(steps, np.int64))
    x = graph.add_node("GatherND", x, indices)

    slice_axes = [axis for axis in order if axis not in dimension_numbers.collapsed_slice_dims]
    x = _add_reshape(graph, x, [*batch, *(sizes[axis] for axis in slice_axes)])
    in_slice = dict(zip(sorted(slice_axes), dimension_numbers.offset_dims, strict=True))
    result_axes = range(_get_result(equation).ndim)
    in_batch = [axis for axis in result_axes if axis not in dimension_numbers.offset_dims]
    result_order = np.argsort(in_batch + [in_slice[axis] for axis in slice_axes]).tolist()
    return _add_transpose(graph, x, result_order)


@_register_rule("dot_general")
def _translate_dot_general(
    graph: Graph, equation: JaxprEqn, *factors: Value, **params: Any
) -> Value:
    """Reshapes each factor to a batch of matrices, and multiplies them."""
    matrices = []
    for side, x in enumerate(factors):
        shape = _get_operand(equation, side).shape
        summed, batch = (axes[side] for axes in params["dimension_numbers"])
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
        groups = [[axis] for axis in batch] + ([summed, free] if side else [free, summed])
        x = _add_transpose(graph, x, [axis for group in groups for axis in group])
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        matrices.append(_add_reshape(graph, x, sizes))
    return _add_reshape(graph, graph.add_node("MatMul", *matrices), _get_result(equation).shape)


@_register_rule("conv_general_dilated")
def _translate_convolution(
    graph: Graph, _: JaxprEqn, x: Value, kernel: Value, **params: Any
) -> Value:
    if set(params["lhs_dilation"]) != {1}:
        raise NotImplementedError("a transposed convolution")
    dimension_numbers = params["dimension_numbers"]
    before, after = zip(*params["padding"], strict=True)
    y = graph.add_node(
        "Conv",
        _add_transpose(graph, x, dimension_numbers.lhs_spec),
        _add_transpose(graph, kernel, dimension_numbers.rhs_spec),
        strides=params["window_strides"],
        pads=before + after,
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return _add_transpose(graph, y, np.argsort(dimension_numbers.out_spec).tolist())
