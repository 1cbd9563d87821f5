"""Say what is offloaded, and why anything is left to TVM. Needs neither nvcc nor a GPU."""

import argparse

from . import source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..patterns import explain
    from ..pipeline import partition_as_served

    model = source.import_model(arguments)
    print(explain(partition_as_served(model.mod, model.params)))
