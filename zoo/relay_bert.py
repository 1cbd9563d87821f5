"""A HuggingFace `BertModel` as a saved Relay module, op for op as Relay's frontends spell it."""

import math

import numpy as np

from zoo.relay_writer import RelayWriter

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class FromPyTorch:
    """The spelling of `relay.frontend.from_pytorch`, as in the fixture bert_fp32."""

    def __init__(self, state, heads, batch, seq):
        """`state` maps the names of a `BertModel`'s weights to arrays."""
        self.op = RelayWriter()
        self.state, self.heads, self.batch, self.seq = state, heads, batch, seq
        self.positions, self.width = state["embeddings.position_embeddings.weight"].shape

    def save(self, folder):
        op, shape = self.op, (self.batch, self.seq)
        ids, mask, types = (op.input(name, shape, "int64") for name in INPUTS)
        x = op("add", self.embed("word", ids), self.embed("token_type", types))
        x = op("add", x, self.embed("position", self.position_ids(ids)))
        x = self.norm("embeddings.LayerNorm", x)
        for axis in (1, 2):
            mask = op("expand_dims", mask, axis=axis, num_newaxis=1)
        hidden = op("subtract", 1.0, op("multiply", 1.0, op("cast", mask, dtype="float32")))
        mask = op("multiply", hidden, np.finfo("float32").min)
        for layer in range(sum(name.endswith("query.bias") for name in self.state)):
            x = self.layer(f"encoder.layer.{layer}", x, mask)
        first = op("take", x, 0, axis=1, batch_dims=0, mode="wrap")
        pooled = op("nn.dense", first, self.weight("pooler.dense.weight"), out_dtype="")
        pooled = op("nn.bias_add", pooled, self.weight("pooler.dense.bias"), axis=-1)
        return op.save([x, op("tanh", pooled)], folder)

    def layer(self, name, x, mask):
        op, head = self.op, self.width // self.heads

        def heads(role, axes):
            y = self.linear(f"{name}.attention.self.{role}", x)
            return op("transpose", self.view(y, self.heads, head), axes=axes)

        q, k = heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1])
        batch = (self.batch, self.heads)
        scores = op("divide", self.matmul(q, k, batch, self.seq, head, self.seq), math.sqrt(head))
        weights = op("nn.softmax", op("add", scores, mask), axis=-1)
        y = self.matmul(weights, heads("value", [0, 2, 1, 3]), batch, self.seq, self.seq, head)
        y = self.view(op("transpose", y, axes=[0, 2, 1, 3]), self.width)
        y = self.linear(f"{name}.attention.output.dense", y)
        x = self.norm(f"{name}.attention.output.LayerNorm", op("add", y, x))
        y = self.gelu(self.linear(f"{name}.intermediate.dense", x))
        y = self.linear(f"{name}.output.dense", y)
        return self.norm(f"{name}.output.LayerNorm", op("add", y, x))

    def weight(self, name):
        return self.op.weight(name, self.state[name])

    def position_ids(self, ids):
        table = self.op.weight("position_ids", np.arange(self.positions)[None])
        return self.op("strided_slice", table, begin=[0, 0], end=[1, self.seq], strides=[1, 1])

    def embed(self, kind, ids):
        table = self.weight(f"embeddings.{kind}_embeddings.weight")
        ids = self.op("cast", ids, dtype="int32")
        return self.op("take", table, ids, axis=0, batch_dims=0, mode="clip")

    def view(self, x, *trailing):
        return self.op("reshape", x, newshape=[self.batch, self.seq, *trailing])

    def matmul(self, a, b, batch, m, k, n):
        op = self.op
        a = op("reshape", op("broadcast_to", a, shape=[*batch, m, k]), newshape=[-1, m, k])
        b = op("reshape", op("broadcast_to", b, shape=[*batch, k, n]), newshape=[-1, k, n])
        y = op("nn.batch_matmul", a, b, transpose_a=0, transpose_b=0, out_dtype="")
        return op("squeeze", op("reshape", y, newshape=[*batch, m, n]), axis=[])

    def linear(self, name, x):
        n, k = self.state[f"{name}.weight"].shape
        weight = self.op("transpose", self.weight(f"{name}.weight"), axes=[1, 0])
        y = self.matmul(x, weight, [self.batch], self.seq, k, n)
        return self.op("nn.bias_add", y, self.weight(f"{name}.bias"), axis=-1)

    def norm(self, name, x):
        affine = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.op("nn.layer_norm", x, *affine, axis=-1, epsilon=1e-12, center=1, scale=1)

    def gelu(self, x):
        op = self.op
        erf = op("erf", op("multiply", x, math.sqrt(0.5)))
        return op("multiply", x, op("add", 0.5, op("multiply", erf, 0.5)))


class FromOnnx(FromPyTorch):
    """The spelling of `relay.frontend.from_onnx`: embedded weights, and sizes read at run time.

    `batch` and `seq` may be None.
    """

    def weight(self, name):
        return self.op.constant(self.state[name])

    def sizes(self, x, begin, end):
        shape = self.op("shape_of", x, dtype="int64")
        return self.op("strided_slice", shape, begin=[begin], end=[end], strides=[1])

    def join(self, *parts):
        return self.op("concatenate", list(parts), axis=0)

    def position_ids(self, ids):
        op, table = self.op, self.op.constant(np.arange(self.positions)[None])
        shape, axes = op("shape_of", table, dtype="int64"), np.array([1])
        end = op("scatter_elements", shape, axes, self.sizes(ids, 1, 2), axis=0)
        begin = op.constant([0, 0])
        begin = op("where", op("less", begin, 0), op("add", begin, shape), begin)
        begin = op("where", op("greater_equal", begin, shape), shape, begin)
        return op("dyn.strided_slice", table, begin, end, np.array([1, 1]), slice_mode="end")

    def embed(self, kind, ids):
        op, name = self.op, f"embeddings.{kind}_embeddings.weight"
        ids = op("where", op("less", ids, 0), op("add", ids, len(self.state[name])), ids)
        return op("take", self.weight(name), ids, axis=0, batch_dims=0, mode="clip")

    def view(self, x, *trailing):
        return self.op("dyn.reshape", x, self.join(self.sizes(x, 0, 2), np.array(trailing)))

    def matmul(self, a, b, *static_sizes):
        op = self.op
        batch = op("maximum", self.sizes(b, 0, 2), self.sizes(a, 0, 2))

        def matrices(x):
            x = op("dyn.broadcast_to", x, self.join(batch, self.sizes(x, 2, 4)))
            return op("dyn.reshape", x, self.join(np.array([-1]), self.sizes(x, 2, 4)))

        y = op("nn.batch_matmul", matrices(a), op("transpose", matrices(b), axes=[0, 2, 1]))
        return op("dyn.reshape", y, self.join(batch, self.sizes(a, 2, 3), self.sizes(b, 3, 4)))

    def linear(self, name, x):
        op, (n, k) = self.op, self.state[f"{name}.weight"].shape
        y = op("nn.dense", op("reshape", x, newshape=[-1, k]), self.weight(f"{name}.weight"))
        y = op("dyn.reshape", y, self.join(self.sizes(x, 0, 2), np.array([n])))
        return op("add", self.weight(f"{name}.bias"), y)

    def norm(self, name, x):
        op, last = self.op, {"axis": [2], "keepdims": 1, "exclude": 0}
        mean = op("mean", x, **last)
        scale = op("divide", 1.0, op("sqrt", op("add", op("variance", x, mean, **last), 1e-12)))
        y = op("multiply", op("subtract", x, mean), scale)
        y = op("multiply", y, self.weight(f"{name}.weight"))
        return op("add", y, self.weight(f"{name}.bias"))

    def gelu(self, x):
        op = self.op
        erf = op("erf", op("divide", x, math.sqrt(2)))
        return op("multiply", op("multiply", x, op("add", erf, 1.0)), 0.5)
