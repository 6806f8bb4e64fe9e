"""A training or evaluation graph, whose inputs are the user's, then weights, then gradients."""

import copy
from typing import Any

import numpy as np
import onnx

from ..files import ArtifactError, PathLike, companions, load_model, replacing
from ..operators.links import drop_idle_statistics
from ..order import names_read
from ..program import checked_feed, load
from .contents import Contents

GRAD = "_grad.accumulation.buffer"
DONE = "_grad.accumulation.out"
RESET = "lazy_reset_grad"
MOST_INLINE_BYTES = 1800 * 2**20  # a protobuf holds 2 GiB


class Graph:
    def __init__(self, path: PathLike, argument: str, contents: Contents) -> None:
        self.model = load_model(path, argument)
        self._contents = contents
        graph = self.model.graph
        stored = {initializer.name for initializer in graph.initializer} - contents.weights.keys()
        self._types = {value.name: value.type for value in graph.input if value.name not in stored}
        self.learned = [name.removesuffix(GRAD) for name in self._types if name.endswith(GRAD)]
        names = [name for name in self._types if name != RESET and not name.endswith(GRAD)]
        weights = [name for name in names if name in contents.weights or name in self.learned]
        self.inputs = names[: names.index(weights[0])] if weights else names
        self.weights = names[len(self.inputs) :]
        self.outputs = [value.name for value in graph.output if not value.name.endswith(DONE)]
        try:
            self._require_fit()
        except (TypeError, ValueError) as error:
            raise ArtifactError(f"the checkpoint does not fit {path}: {error}") from None
        self._program = load(self.model)

    def _require_fit(self) -> None:
        held = self._contents.weights
        trainable = self._contents.trainable
        if missing := [name for name in self.weights if name not in held]:
            raise ValueError(f"it lacks the parameters {missing}")
        if held and not self.weights:
            raise ValueError("the graph takes none of its parameters")
        if self.learned and (differing := trainable.symmetric_difference(self.learned)):
            raise ValueError(f"only one of them trains {sorted(differing)}")
        for name in () if self._contents.is_nominal else self.weights:
            self._checked(f"the parameter {name!r}", name, held[name])

    def shape_of(self, name: str) -> list[int]:
        """As declared, with 0 for a size that may vary."""
        return [axis.dim_value for axis in self._types[name].tensor_type.shape.dim]

    def _checked(self, label: str, name: str, value: Any) -> np.ndarray:
        array = checked_feed(label, value, self._types[name])
        shape = self.shape_of(name)
        fits = len(shape) == array.ndim and all(
            n in (0, m) for n, m in zip(shape, array.shape, strict=True)
        )
        if self._types[name].tensor_type.HasField("shape") and not fits:
            expected = ", ".join(str(size or "any") for size in shape)
            raise ArtifactError(f"{label} has shape {list(array.shape)}: expected [{expected}]")
        return array

    def run(self, inputs: list[Any], reset: bool) -> list[np.ndarray]:
        if len(inputs) != len(self.inputs):
            raise ArtifactError(f"got {len(inputs)} inputs: expected {self.inputs}")
        feeds = {
            name: self._checked(f"the input {name!r}", name, value)
            for name, value in zip(self.inputs, inputs, strict=True)
        }
        state = {name: self._contents.weights[name] for name in self.weights}
        state |= {name + GRAD: self._contents.grads[name] for name in self.learned}
        feeds |= {**state, RESET: np.array([reset])}
        return self._program.run_once(self.outputs, feeds, list(state.values()))

    def export(self, path: PathLike, outputs: list[str]) -> None:
        """The nodes that these outputs need, with the weights as they are now."""
        model = copy.deepcopy(self.model)
        graph = model.graph
        drop_idle_statistics(graph.node, self._program.opsets[""])
        # The model's own outputs have a declared type only if they were additional outputs.
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        described = {
            name: onnx.helper.make_empty_tensor_value_info(name)
            for node in graph.node
            for name in filter(None, node.output)
        }
        described |= {value.name: value for value in (*inferred, *graph.output)}
        if not outputs or isinstance(outputs, str) or set(outputs) - described.keys():
            raise ArtifactError(
                f"graph_output_names is {outputs!r}: expected a list of the evaluation graph's "
                f"values, such as the model's own outputs. Its last are {[*described][-6:]}"
            )
        needed = set(outputs)
        nodes = []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(names_read([node]))
        weights = {name: self._contents.weights[name] for name in self.weights if name in needed}
        pruned = onnx.helper.make_graph(
            nodes[::-1],
            graph.name,
            [value for value in graph.input if value.name in needed.intersection(self.inputs)],
            [described[name] for name in outputs],
            [tensor for tensor in graph.initializer if tensor.name in needed - weights.keys()]
            + [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        model.graph.CopyFrom(pruned)
        is_large = sum(array.nbytes for array in weights.values()) > MOST_INLINE_BYTES
        with replacing(path) as draft:
            onnx.save(
                model, draft, save_as_external_data=is_large, location=companions(draft)[0].name
            )
