"""Builds an ONNX graph node by node, with shapes that may be symbolic."""

import ast
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}

Value = str  # the name of a node's result


class Graph:
    """An ONNX graph under construction. Input dimensions are named like `people` or `14*rows`."""

    def __init__(self, inputs: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._inputs = inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[Value, np.ndarray] = {}
        self._names = (f"v{number}" for number in itertools.count())
        self._dimensions: dict[str, Value] = {}
        for name, array in inputs.items():
            for axis, size in enumerate(array.shape):
                if not isinstance(size, int):
                    factor, _, variable = str(size).rpartition("*")
                    length = self.add_node("Shape", name, start=axis, end=axis + 1)
                    self._dimensions[variable] = self.add_node("Div", length, [int(factor or 1)])

    def add_node(self, operator: str, *inputs: Value | Sequence[Any], **attributes: Any) -> Value:
        """Adds a node and returns its first result. A sequence in `inputs` is a vector of sizes."""
        names = [item if isinstance(item, str) else self.add_sizes(item) for item in inputs]
        results = list(itertools.islice(self._names, 2 if operator == "TopK" else 1))
        self._nodes.append(helper.make_node(operator, names, results, **attributes))
        return results[0]

    def add_constant(self, array: Any, dtype: Any = None) -> Value:
        name = next(self._names)
        self._constants[name] = np.asarray(array, dtype)
        return name

    def add_cast(self, x: Value, dtype: Any) -> Value:
        return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_sizes(self, sizes: Sequence[Any]) -> Value:
        """Returns a vector of sizes, any of which may be symbolic."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self.add_constant(sizes, np.int64)
        terms = (ast.parse(str(size), mode="eval").body for size in sizes)
        return self.add_node("Concat", *map(self._add_expression, terms), axis=0)

    def _add_expression(self, term: ast.expr) -> Value:
        """Adds the nodes for a symbolic size, which JAX exposes only as an expression string."""
        match term:
            case ast.Constant(value=number):
                return self.add_sizes([number])
            case ast.Name(id=name):
                return self._dimensions[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.add_node("Neg", self._add_expression(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return self.add_node(
                    _ARITHMETIC[type(op)], self._add_expression(left), self._add_expression(right)
                )
        raise NotImplementedError(f"the size {ast.unparse(term)}")

    def build_model(
        self, results: Mapping[str, Value], shapes: Mapping[str, jax.ShapeDtypeStruct]
    ) -> onnx.ModelProto:
        """Returns the model that computes `results`, without unreachable nodes."""
        nodes = [helper.make_node("Identity", [value], [name]) for name, value in results.items()]
        reachable = set(results.values())
        for node in reversed(self._nodes):
            if reachable.intersection(node.output):
                reachable.update(node.input)
                nodes.append(node)
        constants = [
            numpy_helper.from_array(array, name)
            for name, array in self._constants.items()
            if name in reachable
        ]
        inputs, outputs = _build_value_infos(self._inputs), _build_value_infos(shapes)
        graph = helper.make_graph(nodes[::-1], "point_jax", inputs, outputs, constants)
        return helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="point_jax"
        )


def _build_value_infos(shapes: Mapping[str, jax.ShapeDtypeStruct]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [size if isinstance(size, int) else str(size) for size in array.shape],
        )
        for name, array in shapes.items()
    ]
