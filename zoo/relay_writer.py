"""Write Relay modules and parameters as TVM 0.16 saved them, since no Relay can be installed."""

import base64
import json
import struct

import numpy as np

# Integer attributes that Relay declares as Integer objects. The others are stored in place.
_BOXED = {
    **dict.fromkeys(("stack", "reverse", "gather", "scatter", "scatter_elements"), ("axis",)),
    "take": ("axis", "batch_dims"),
    "gather_nd": ("batch_dims",),
    "repeat": ("repeats", "axis"),
    "cumsum": ("axis", "exclusive"),
    "split": ("indices_or_sections",),
    "reshape_like": ("lhs_end", "rhs_end"),
}
_TYPE_CODES = {"i": 0, "u": 1, "b": 1, "f": 2}


class Ref(int):
    """The index of an object."""


class RelayWriter:
    def __init__(self):
        self.nodes = [{"type_key": ""}]
        self.arrays = []
        self.variables = []
        self.params = {}

    def __call__(self, op, *operands, **attrs):
        """A call. An operand is an expression, a list of them, or a constant."""
        fields = {key: self._attribute(op, key, value) for key, value in attrs.items()}
        return self.object(
            "relay.Call",
            op=op if isinstance(op, Ref) else self._add(type_key="Op", repr_str=op),
            args=self._boxed([self._expression(operand) for operand in operands]),
            attrs=self.object("relay.attrs.Attrs", **fields) if fields else 0,
        )

    def object(self, kind, **fields):
        return self._add(type_key=kind, attrs={key: str(value) for key, value in fields.items()})

    def variable(self, name, shape=(), dtype="float32"):
        """None in `shape` is `relay.Any()`."""
        dims = [self.object("tir.Any") if dim is None else dim for dim in shape]
        declared = self.object("relay.TensorType", dtype=dtype, shape=self._boxed(dims))
        identity = self.object("relay.Id", name_hint=self._boxed(name))
        return self.object("relay.Var", vid=identity, type_annotation=declared)

    def input(self, name, shape, dtype="float32"):
        self.variables.append(self.variable(name, shape, dtype))
        return self.variables[-1]

    def weight(self, name, array):
        self.params[name] = array
        return self.input(name, array.shape, array.dtype.name)

    def constant(self, data):
        array = np.float32(data) if isinstance(data, float) else np.asarray(data)
        self.arrays.append(base64.b64encode(_array_bytes(array)).decode())
        return self.object("relay.Constant", data=len(self.arrays) - 1)

    def item(self, fields, index):
        return self.object("relay.TupleGetItem", tuple_value=fields, index=index)

    def function(self, variables, body):
        return self.object(
            "relay.Function", params=self._boxed(variables), body=self._expression(body)
        )

    def global_name(self, name):
        return self.object("GlobalVar", name_hint=self._boxed(name))

    def save(self, body, folder, **functions):
        """Returns the paths of the module and of its parameters."""
        functions["main"] = self.function(self.variables, body)
        pairs = [x for name, f in functions.items() for x in (self.global_name(name), f)]
        root = self.object("IRModule", functions=self._add(type_key="Map", data=pairs))
        module, params = folder / "model.json", folder / "model.params"
        document = {"root": root, "nodes": self.nodes, "b64ndarrays": self.arrays}
        module.write_text(json.dumps(document))
        save_params(self.params, params)
        return module, params

    def _add(self, **entry):
        self.nodes.append(entry)
        return Ref(len(self.nodes) - 1)

    def _expression(self, value):
        if isinstance(value, list):
            fields = self._boxed([self._expression(field) for field in value])
            return self.object("relay.Tuple", fields=fields)
        return value if isinstance(value, Ref) else self.constant(value)

    def _attribute(self, op, key, value):
        if key.endswith("dtype") or isinstance(value, float):
            return value
        is_in_place = isinstance(value, int) and key not in _BOXED.get(op, ())
        return int(value) if is_in_place else self._boxed(value)

    def _boxed(self, value):
        if value is None or isinstance(value, Ref):
            return value or 0
        if isinstance(value, int):
            return self.object("IntImm", dtype="int64", value=int(value))
        if not isinstance(value, str):
            return self._add(type_key="Array", data=[self._boxed(item) for item in value])
        if value.isascii() and value.isprintable():
            return self._add(type_key="runtime.String", repr_str=value)
        encoded = base64.b64encode(value.encode()).decode()
        return self._add(type_key="runtime.String", repr_b64=encoded)


def save_params(params, path):
    with path.open("wb") as file:
        file.write(struct.pack("<3Q", 0xF7E58D4F05049CB7, 0, len(params)))
        for name in map(str.encode, params):
            file.write(struct.pack("<Q", len(name)) + name)
        file.write(struct.pack("<Q", len(params)))
        file.writelines(map(_array_bytes, params.values()))


def _array_bytes(array):
    bits = 1 if array.dtype == bool else 8 * array.itemsize
    kind = (_TYPE_CODES[array.dtype.kind], bits, 1)
    header = struct.pack("<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, array.ndim, *kind)
    sizes = struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes)
    return header + sizes + array.tobytes()
