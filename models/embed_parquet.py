"""Embeds a Parquet corpus with Ray Data, with one actor for each GPU. Needs the `ray` extra.

    tvm-cutlass compile sentence-transformers/all-MiniLM-L6-v2 -o out/minilm
    python models/embed_parquet.py out/minilm corpus/ vectors/ --column text

Every node must see the compiled folder at the same path.
"""

import argparse
from pathlib import Path

import pyarrow
import ray

import tvm_cutlass_byoc

ROWS_A_CALL = 32768  # Enough that tokenizing overlaps the GPU's work.


class Embed:
    """Ray shows each actor its own GPU alone."""

    def __init__(self, folder, column):
        self.model, self.column = tvm_cutlass_byoc.load(folder), column

    def __call__(self, rows):
        """The rows stay in Arrow: NumPy has no null integer, time zone or map."""
        vectors = self.model.encode(rows[self.column])
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return rows.append_column("embedding", column)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a compiled sentence-transformers checkpoint")
    parser.add_argument("corpus", help="Parquet files")
    parser.add_argument("output", help="a new folder for the same rows, with `embedding`")
    parser.add_argument("--column", default="text")
    given = parser.parse_args()

    ray.init(ignore_reinit_error=True)
    if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
        parser.exit(2, "Ray has no GPU.\n")
    corpus = ray.data.read_parquet(given.corpus)
    if "embedding" in corpus.columns():
        parser.exit(2, "The corpus has a column 'embedding' already. Rename it.\n")
    corpus.map_batches(
        Embed,
        fn_constructor_args=(given.folder.absolute(), given.column),
        batch_size=ROWS_A_CALL,
        batch_format="pyarrow",
        num_gpus=1,
        compute=ray.data.ActorPoolStrategy(size=gpus),
    ).write_parquet(given.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
