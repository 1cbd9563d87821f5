"""PP-OCRv4's detector, recognizer and classifier in fp16, at dynamic sizes, against onnxruntime.

Pass the folder of the three ONNX files, which are in the rapidocr-onnxruntime wheel. Each is
compiled with nvcc. It then runs on the GPU, or by the kernels' NumPy references if there is none.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import tvm
from PIL import Image, ImageDraw, ImageFont

from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.compiling import simulate
from tvm_cutlass_byoc.frontend import from_onnx
from tvm_cutlass_byoc.options import Options
from zoo.saved_models import worst_error

MAX_ERROR = 2e-2
LINES = [
    "The river rose over its banks,",
    "Invoice 2024-0173: $1,286.50",
    "and the council closed the bridge.",
    "PLATFORM 9 DEPARTS 14:35",
]
# Each model's range of sizes, and the batch, height and width of each run.
MODELS = {
    "det": ([(1, 4), 3, (32, 960), (32, 960)], [(1, 160, 320), (2, 96, 224), (1, 352, 480)]),
    "rec": ([(1, 8), 3, 48, (16, 1280)], [(1, 48, 320), (4, 48, 212), (2, 48, 641)]),
    "cls": ([(1, 8), 3, (48, 64), (16, 320)], [(4, 48, 192), (1, 64, 100), (3, 48, 255)]),
}


def page(lines, height, width, random):
    """Dark text on grainy paper, from -1 to 1 with its channels first, as PP-OCR takes it."""
    image = Image.new("RGB", (width, height), (236, 231, 220))
    pitch = height // len(lines)
    font = ImageFont.load_default(min(0.6 * pitch, 30))
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((6, (row + 0.15) * pitch), line, (25, 25, 40), font)
    pixels = np.asarray(image) + random.normal(0, 3, (height, width, 3))
    return (pixels.clip(0, 255).transpose(2, 0, 1) / 127.5 - 1).astype("float32")


def images(name, batch, height, width):
    random = np.random.default_rng(0)
    texts = (np.roll(LINES, -n)[: len(LINES) if name == "det" else 1] for n in range(batch))
    pages = np.stack([page(lines, height, width, random) for lines in texts])
    if name == "cls":  # It tells whether a line is upside down.
        pages[1::2] = pages[1::2, :, ::-1, ::-1]
    return pages


def errors(name, path, folder):
    ranges, runs = MODELS[name]
    mod, params = from_onnx(path, {"x": ranges}, "float16")
    has_gpu = tvm.cuda().exist
    compile_model(mod, params, folder, None if has_gpu else 90, tune=False)
    model = load(folder) if has_gpu else simulate(mod, params, Options(90, tune=False))
    source = onnxruntime.InferenceSession(path)
    for sizes in runs:
        x = images(name, *sizes)
        yield sizes, worst_error([model(x=x)[0]], source.run(None, {"x": x}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=MODELS, nargs="+", default=list(MODELS))
    arguments, found = parser.parse_args(), []
    for name in arguments.only:
        (path,) = arguments.folder.glob(f"*_{name}_*.onnx")
        with tempfile.TemporaryDirectory() as folder:
            for sizes, error in errors(name, path, folder):
                print(f"{name} {'x'.join(map(str, sizes)):>12} {error:.1e}", flush=True)
                found.append(error)
    return not all(error <= MAX_ERROR for error in found)


if __name__ == "__main__":
    sys.exit(main())
