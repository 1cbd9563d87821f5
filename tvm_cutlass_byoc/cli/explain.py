"""Say what is offloaded, and why anything is left to TVM. Needs neither nvcc nor a GPU."""

import argparse
from pathlib import Path

from ..runtime.manifest import Manifest
from . import calibration, source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser, f"a compiled folder; or {source.MODEL_HELP}")
    source.add_build_arguments(parser)
    calibration.add_argument(parser)
    parser.add_argument("--drop-padding", action="store_true", help="as for compile")


def run(arguments: argparse.Namespace) -> None:
    if source.is_compiled(folder := Path(arguments.model).expanduser()):
        unknown = "An earlier release compiled this, and kept no report. Explain its source."
        print(Manifest.read(folder).explanation or unknown)
        return
    from ..compiling import as_compiled, calibrated
    from ..options import Options
    from ..report import report_on

    options = Options.parse({**source.build_options(arguments), "tune": False})
    typical, model = calibration.read(arguments), source.import_model(arguments)
    batches = calibration.batches(typical, arguments, model)
    recipe = calibrated(model.mod, model.params, options, batches).recipe
    program = as_compiled(model.mod, model.params, options, arguments.drop_padding, recipe=recipe)
    print(report_on(program))
