"""Seeded random graphs, which give fusion and partitioning shapes that nobody thought of."""

import math

from graphs import Graph


class RandomGraph:
    """Keeps a pool of values with their shapes. Axis 0 is the batch, and stays so."""

    def __init__(self, seed):
        self.g = Graph(seed=seed)
        self.random = self.g.random
        shape = [self.pick([1, 2, 3, 4, 6, 17]) for _ in range(3)]
        x = self.g.batched(self.g.normal(5, *shape))
        self.pool = [(self.g.op("Mul", x, self.weight(shape)), shape)]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def weight(self, shape):
        return self.g.weight(self.g.normal(*shape))

    def axis(self, shape):
        return int(self.random.integers(len(shape)))

    def unary(self, x, shape):
        return self.g.op(self.pick(["Tanh", "Sigmoid", "Sin", "Gelu"]), x), shape

    def with_weight(self, x, shape):
        sizes = [self.pick([1, size]) for size in shape]
        shared = [name for name, array in self.g.weights.items() if list(array.shape) == shape]
        return self.g.op(
            self.pick(["Add", "Mul"]), x, self.pick([*shared, self.weight(sizes)])
        ), shape

    def with_earlier(self, x, shape):
        other, _ = self.pick([item for item in self.pool if math.prod(item[1]) == math.prod(shape)])
        return self.g.op(
            self.pick(["Add", "Mul"]), x, self.g.op("Reshape", other, [0, *shape])
        ), shape

    def transpose(self, x, shape):
        order = [int(axis) for axis in self.random.permutation(len(shape))]
        return self.g.op("Transpose", x, perm=[0, *(a + 1 for a in order)]), [
            shape[a] for a in order
        ]

    def reshape(self, x, shape):
        rest, sizes = math.prod(shape), []
        for _ in range(self.pick([1, 2, 3])):
            sizes.append(self.pick([size for size in range(1, rest + 1) if rest % size == 0]))
            rest //= sizes[-1]
        return self.g.op("Reshape", x, [0, *sizes, rest]), [*sizes, rest]

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 2, -1])
        start, end = (shape[axis] // 3, shape[axis]) if step > 0 else (shape[axis] - 1, -99999)
        size = len(range(start, max(end, -1), step))
        return self.g.op("Slice", x, [start], [end], [axis + 1], [step]), resized(shape, axis, size)

    def concat(self, x, shape):
        axis, (other, _) = self.axis(shape), self.pick([i for i in self.pool if i[1] == shape])
        return self.g.op("Concat", x, other, axis=axis + 1), resized(shape, axis, 2 * shape[axis])

    def centre(self, x, shape):
        axes = sorted({self.axis(shape) + 1, self.axis(shape) + 1})
        reduced = self.g.op(self.pick(["ReduceMean", "ReduceLogSumExp"]), x, axes)
        return self.g.op("Add", x, self.g.op("Tanh", reduced)), shape

    def reduce(self, x, shape):
        axis = self.axis(shape)
        return self.g.op("ReduceMean", x, [axis + 1]), resized(shape, axis, 1)

    def softmax(self, x, shape):
        return self.g.op("Softmax", x, axis=self.axis(shape) + 1), shape

    def linear(self, x, shape):
        size = self.pick([3, 8, 20])
        matrix = self.g.weight(self.g.normal(size, shape[-1]) / math.sqrt(shape[-1]))
        return self.g.op("MatMul", x, self.g.op("Transpose", matrix)), [*shape[:-1], size]

    def gram(self, x, shape):
        rank = len(shape) + 1
        swapped = self.g.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
        scaled = self.g.op("Mul", self.g.op("MatMul", x, swapped), 1 / shape[-1])
        return self.g.op("Tanh", scaled), [*shape[:-1], shape[-2]]

    def finish(self, steps):
        moves = [self.unary, self.with_weight, self.with_earlier, self.transpose, self.reshape]
        moves += [
            self.slice,
            self.concat,
            self.centre,
            self.reduce,
            self.softmax,
            self.linear,
            self.gram,
        ]
        while len(self.pool) < steps:
            value, shape = self.pick(moves)(*self.pick(self.pool[-2:]))
            if math.prod(shape) <= 2000:
                self.pool.append((value, shape))
        ends = [self.g.op("Flatten", value) for value, _ in self.pool[::-5]]
        return self.g.output(self.g.op("Concat", *ends, axis=1))


def resized(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]
