"""The tables of docs/performance.md: the benchmark that gives each one's rows, and its columns."""

import re
from dataclasses import dataclass

SPEED = "speed over torch.compile"
TIMES = {"ours, ms": "ours", "torch.compile, ms": "torch.compile", "speed-up": SPEED}
ERROR = {"our error over PyTorch's": r"error (of ours )?over PyTorch's .*"}
NETWORKS = {
    "ours, ms": "ours",
    "speed-up": SPEED,
    **ERROR,
    "in TVM's kernels": "time in TVM's kernels",
}
FLOAT8 = " ".join(f"bert-large:{shape}:float8" for shape in ("1x128", "8x128", "32x384"))


@dataclass(frozen=True)
class Table:
    command: str  # A module of this folder, and its arguments.
    heading: str
    columns: dict[str, str]  # The pattern of the row that fills each. A case needs the first.

    def markdown(self, report):
        cases = {}
        for row in (row for row in report["rows"] if "value" in row):
            for title, pattern in self.columns.items():
                if re.fullmatch(pattern, row["name"]):
                    cases.setdefault(row["case"], {})[title] = figure(row, title)
        lines = [[self.heading, *self.columns], ["---"] * (1 + len(self.columns))]
        lines += (
            [case, *(cells.get(title, "") for title in self.columns)]
            for case, cells in cases.items()
            if next(iter(self.columns)) in cells or case.startswith("geometric mean")
        )
        caption = f"`python -m benchmarks.{self.command}`, on an {report['gpu']}:"
        return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def figure(row, title):
    value, unit = row["value"], row["unit"]
    if unit == "x":
        return f"{value:.2f}x"
    if unit == "%":
        return f"{value:.1f}%"
    digits = f"{value:.1e}".replace("e-0", "e-") if 0 < abs(value) < 0.01 else f"{value:#.3g}"
    number = f"{value:,.0f}" if abs(value) >= 100 else digits
    return number if title.endswith(unit) else f"{number} {unit}"


BERT = "bert --rows torch-compile host padding --plot docs/bert_large.png"
TABLES = {
    "bert": Table(
        BERT,
        "model",
        TIMES
        | {"our error": "error of ours", "PyTorch's in fp16": "error of PyTorch in fp16"}
        | {"over the bare graph, us": "added to the bare graph's replay"},
    ),
    "unpadded": Table(
        BERT,
        "model",
        {
            "ours, ms": "ours with padding dropped",
            "the unpadded chain, ms": "the unpadded chain",
            "speed-up": "its speed over the unpadded chain",
            "over padded torch.compile": "its speed over padded torch.compile",
        },
    ),
    "peers": Table(
        "bert --models large --rows other-peers tvm dynamic soak",
        "model",
        {
            "over max-autotune": "speed over max-autotune",
            "over the hand-fused chain": "speed over the hand-fused chain",
            "over stock TVM": "speed over stock TVM",
            "a dynamic build's time": "time of the dynamic build over the static",
        },
    ),
    "shapes": Table(
        "shapes --seed 271828",
        "shape",
        {"ours, ms": "ours", "speed-up": SPEED, "our error": "error"},
    ),
    "encoders": Table("models", "model", TIMES | {"dynamic build, ms": "dynamic"} | ERROR),
    "convolutions": Table(
        "models resnet:32x1 resnet:1x1 convnext:32x1 whisper:8x1", "model", TIMES | ERROR
    ),
    "networks": Table("networks", "network", NETWORKS),
    "drawn": Table("networks --seed 29545", "network", NETWORKS),
    "reductions": Table("reductions", "case", {"us": "ours", "of a copy": "of a copy"}),
    "experts": Table(
        "experts",
        "shape",
        {"ours, ms": "ours", "peer, ms": "grouped_mm", "speed-up": SPEED, **ERROR},
    ),
    "embedding": Table(
        "embedding minilm base reranker",
        "model",
        {
            "sentence-transformers, texts/s": "sentence-transformers at its best batch size.*",
            "`encode`": "(encode|predict) in bulk",
            "`optimize`": "optimize in bulk",
            "its one query, ms": "sentence-transformers, one query",
            "`encode`'s": "(encode|predict), one query",
            "`optimize`'s": "optimize, one query",
        },
    ),
    "threads": Table(
        "embedding minilm base reranker",
        "model",
        {"from 64 threads, /s": "lone queries from 64 threads", "from one, /s": "from one thread"},
    ),
    "torch.compile": Table(
        "torch_compile",
        "model",
        {"our backend, ms": "ours", "Inductor, ms": "inductor", "speed-up": "speed over Inductor"},
    ),
    "mma.sync": Table("mma_sync", "model", TIMES | ERROR),
    "fp8": Table(
        f"models {FLOAT8}",
        "model",
        {
            "ours, ms": "ours",
            "over torch.compile in fp16": SPEED,
            "over `_scaled_mm`": "speed over scaled_mm",
        },
    ),
    "int8": Table(
        "quantized_onnx",
        "shape",
        {
            "int8, ms": "int8",
            "over our own fp16": "speed of int8 over fp16",
            "our error over onnxruntime's": "error over onnxruntime's .*",
        },
    ),
    "attention": Table(
        "attention", "case", {"ours, us": "ours", "TFLOP/s": "rate", "speed-up": "speed over cuDNN"}
    ),
    "gemms": Table(
        "gemm --only BERT odd --no-tune",
        "layer",
        {"ours, us": "ours", "speed-up": "speed over cuBLAS"},
    ),
    "dynamic-gemm": Table(
        "gemm --only dynamic --no-tune",
        "rows",
        {"ours, us": "ours", "speed-up": "speed over cuBLAS"},
    ),
    "other-gemms": Table(
        "gemm --only ^3 fp64 128x128x64 128x64x128 x4096x4096 packed --no-tune",
        "problem",
        {"ours, us": "ours", "speed-up": "speed over cuBLAS( in TF32)?"},
    ),
    "scripts": Table(
        "scripts",
        "model",
        {"the script, ms": "script", "peer, ms": "peer", "ratio": "script over peer"},
    ),
}


def with_table(page, name, text):
    """A page marks the place of each table with two comments."""
    place = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    written, count = place.subn(lambda found: f"{found[1]}{text}\n{found[2]}", page)
    if count != 1:
        raise ValueError(f"The page has {count} places for the table {name}.")
    return written
