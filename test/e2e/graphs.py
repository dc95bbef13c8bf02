"""Builds small ONNX models, and compares gpipe's answers with independent ones."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from gpipe_reference.tools import Program


class Graph:
    """Arrays given as operands become constants; other values go by name."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.outputs, self.weights, self.data = [], [], [], {}, {}
        self.functions = []

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, array, name=None, dims=None):
        name = name or f"input{len(self.inputs)}"
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, dims or array.shape))
        self.data[name] = array
        return name

    def batched(self, array, name=None):
        return self.input(array, name, ["batch", *array.shape[1:]])

    def weight(self, array, name=None):
        name = name or f"weight{len(self.weights)}"
        self.weights[name] = array
        return name

    def op(self, kind, *operands, outputs=1, **attributes):
        names = [
            x
            if isinstance(x, str)
            else self.op("Constant", value=numpy_helper.from_array(_array(x)))
            for x in operands
        ]
        results = [f"{kind}{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(
            helper.make_node(kind, names, results, **{"name": results[0], **attributes})
        )
        return results[0] if outputs == 1 else results

    def output(self, *names):
        self.outputs += [onnx.ValueInfoProto(name=name) for name in names]
        return self

    def model(self, **replaced_weights):
        weights = self.weights | replaced_weights
        tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
        graph = helper.make_graph(self.nodes, "test", self.inputs, self.outputs, tensors)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(x, 1) for x in domains),
        ]
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=10
        )

    def save(self, folder, **more_data):
        """Writes model.onnx and data.npz, and returns their paths."""
        onnx.save(self.model(), folder / "model.onnx")
        np.savez(folder / "data.npz", **self.data, **more_data)
        return folder / "model.onnx", folder / "data.npz"

    def expected(self, **replaced_weights):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        model = self.model(**replaced_weights).SerializeToString()
        results = onnxruntime.InferenceSession(model, options).run(None, self.data)
        return {output.name: result for output, result in zip(self.outputs, results, strict=True)}


def _array(value):
    """Python's floats mean float32, and its integers int64."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == float else array


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of each expected array's largest finite value."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        if array.dtype.kind == "f":
            scale = np.abs(array[np.isfinite(array)]).max(initial=0)
            np.testing.assert_allclose(actual[name], array, 0, tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], array, err_msg=name)


def check_inference(graph, folder, **options):
    model, data = graph.save(folder)
    assert_close(
        Program.compile(model, folder / "program", **options).infer(data), graph.expected()
    )


def check_gradients(graph, folder, **options):
    """Compares each weight's gradient under mse with ONNX Runtime's finite differences."""

    def first_output(**weights):
        return next(iter(graph.expected(**weights).values())).astype(float)

    output = first_output()
    labels = graph.normal(*output.shape)
    model, data = graph.save(folder, labels=labels)
    program = Program.compile(model, folder / "program", loss="mse", optimizer="sgd", **options)
    assert_close(program.infer(data), graph.expected())
    gradients = program.gradients(data)
    slope = 2 * (output - labels) / output.size

    def difference(name, direction, step):
        ahead, behind = ((graph.weights[name] + s * direction).astype("f") for s in (step, -step))
        change = first_output(**{name: ahead}) - first_output(**{name: behind})
        return (slope * change).sum() / (2 * step)

    for name, weight in graph.weights.items():
        gradient, direction = gradients.get(name, 0 * weight), graph.normal(*weight.shape)
        # A long step may cross a kink, and a short one may drown in rounding.
        error = min(
            abs((gradient * direction).sum() - difference(name, direction, step))
            for step in (1e-1, 1e-2, 1e-3, 1e-4)
        )
        assert error <= 0.01 * np.linalg.norm(gradient) + 1e-5 * np.linalg.norm(slope), name


def assert_gradients_match(actual, expected):
    """The file holds a tied weight under only one of its names."""
    stored = [name for name in expected if name in actual]
    largest = max(np.linalg.norm(gradient) for gradient in expected.values())
    for name, gradient in expected.items():
        own = next(
            other
            for other in [name, *stored]
            if other in actual and np.array_equal(expected[other], gradient)
        )
        # Some gradients, such as that of a key's bias, are zero but for rounding.
        limit = 2e-5 * np.linalg.norm(gradient) + 1e-6 * largest
        assert np.linalg.norm(actual[own] - gradient) <= limit, name
    for name in actual.keys() - expected.keys():
        assert not actual[name].any(), f"{name} must not train"
