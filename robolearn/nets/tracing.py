"""Stand-ins for arrays that write down, as an ONNX graph, what numpy code does with them.

So an export is the very code that acts, and no second implementation has to be kept in step. Only
what that code uses is covered.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from robolearn.core import plugins
from robolearn.core.spec import Array

_OPSET, _IR_VERSION = 17, 8
_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "tanh": "Tanh",
    "floor_divide": "Div",
    "equal": "Equal",
    "rint": "Round",
}


def _stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type to compute in. Few runtimes do arithmetic on the others."""
    return np.dtype({"f": np.float32, "u": np.int32, "i": np.int64, "b": np.bool_}[dtype.kind])


class Graph:
    def __init__(self) -> None:
        self._onnx = plugins.extra("onnx", "onnx", "Exporting")
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: dict[tuple[object, ...], Any] = {}

    def input(self, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        self._inputs.append(self._declared(name, example := np.zeros(shape, dtype)))
        return self.node("Cast", [name], example, to=self.code(_stored(dtype)))

    def node(self, operator: str, inputs: Sequence[str], example: Any, **attributes: Any) -> Traced:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, [name], **attributes))
        return Traced(self, name, np.asarray(example))

    def name(self, value: Any, dtype: Any = np.int64) -> str:
        """Return the name of a traced value or a constant, as that type."""
        stored = _stored(np.dtype(dtype))
        if isinstance(value, Traced):
            return value.name if _stored(value.dtype) == stored else value.astype(stored).name
        array = np.asarray(value, stored)
        key, name = (stored, array.shape, array.tobytes()), f"constant_{len(self._constants)}"
        return self._constants.setdefault(key, self._onnx.numpy_helper.from_array(array, name)).name

    def code(self, dtype: np.dtype[Any]) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(dtype)

    def model(self, outputs: dict[str, Traced]) -> Any:
        helper = self._onnx.helper
        nodes = self._nodes + [
            helper.make_node("Identity", [v.name], [k]) for k, v in outputs.items()
        ]
        declared = [self._declared(name, value.example) for name, value in outputs.items()]
        graph = helper.make_graph(nodes, "policy", self._inputs, declared, self._constants.values())
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="robolearn"
        )

    def _declared(self, name: str, example: Array) -> Any:
        return self._onnx.helper.make_tensor_value_info(
            name, self.code(example.dtype), example.shape
        )


class Traced(NDArrayOperatorsMixin):
    """Every operation is also done on `example`, which gives the shape and type of its result."""

    def __init__(self, graph: Graph, name: str, example: Array) -> None:
        self._graph, self.name, self.example = graph, name, example
        self.shape, self.dtype = example.shape, example.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # the result is a new value in any case
        with np.errstate(all="ignore"):
            result = ufunc(*map(_example, inputs), **options)
        common = np.result_type(*map(_example, inputs)) if result.dtype == bool else result.dtype
        names = [self._graph.name(each, common) for each in inputs]
        return self._graph.node(_OPERATORS[ufunc.__name__], names, result)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        parts, axis = args[0], args[1] if len(args) > 1 else 0
        if function is np.stack:
            parts = [part.reshape(np.expand_dims(_example(part), axis).shape) for part in parts]
        elif function is not np.concatenate:
            return NotImplemented
        result = np.concatenate([_example(part) for part in parts], axis, **options)
        names = [self._graph.name(part, result.dtype) for part in parts if _example(part).size]
        return self._graph.node("Concat", names, result, axis=axis)

    def _then(self, operator: str, example: Any, *more: Any, **attributes: Any) -> Traced:
        inputs = [self.name, *map(self._graph.name, more)]
        return self._graph.node(operator, inputs, example, **attributes)

    def __len__(self) -> int:
        return len(self.example)

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, where: Any) -> Traced:
        places = np.arange(self.example.size).reshape(self.shape)[where]
        if places.size == self.example.size and (np.diff(places.ravel()) == 1).all():
            return self.reshape(places.shape)
        return self.ravel().take(places, 0)

    def take(self, indices: Array, axis: int) -> Traced:
        return self._then("Gather", self.example.take(indices, axis), indices, axis=axis)

    def reshape(self, *shape: Any) -> Traced:
        result = self.example.reshape(*shape)
        return self._then("Reshape", result, result.shape)

    def ravel(self) -> Traced:
        return self.reshape(-1)

    def swapaxes(self, first: int, second: int) -> Traced:
        order = list(range(len(self.shape)))
        order[first], order[second] = second, first
        return self._then("Transpose", self.example.swapaxes(first, second), perm=order)

    @property
    def T(self) -> Traced:
        return self._then("Transpose", self.example.T)

    def astype(self, dtype: Any, order: str = "K") -> Traced:
        with np.errstate(all="ignore"):
            result = self.example.astype(dtype)
        return self._then("Cast", result, to=self._graph.code(_stored(result.dtype)))

    def round(self) -> Any:
        return np.rint(self)

    def sum(self, axis: int, dtype: Any, initial: int = 0) -> Any:
        return self._then("ReduceSum", self.example.sum(axis, dtype), [axis], keepdims=0) + initial

    def max(self, axis: int, keepdims: bool = False) -> Traced:
        result = self.example.max(axis, keepdims=keepdims)
        return self._then("ReduceMax", result, axes=[axis], keepdims=int(keepdims))

    def argmax(self, axis: int) -> Traced:
        return self._then("ArgMax", self.example.argmax(axis), axis=axis, keepdims=0)


def _example(value: Any) -> Any:
    return value.example if isinstance(value, Traced) else value
