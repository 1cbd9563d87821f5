"""Texts to vectors against sentence-transformers.

    python -m benchmarks.embedding            on a GPU
    python -m benchmarks.embedding --cosines  real checkpoints on the CPU

The texts are paragraphs of the docstrings of SciPy, scikit-learn, NumPy, SymPy and PyTorch.
"""

import argparse
import copy
import functools
import importlib.util
import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import sentence_transformers as st
import transformers
from sentence_transformers.sentence_transformer import modules

from benchmarks.random_bert import random_bert
from benchmarks.reports import MIB, add_common_arguments, row, run_jobs
from tvm_cutlass_byoc import compile_model, load, optimize
from tvm_cutlass_byoc.backend.manifest import signature
from tvm_cutlass_byoc.cli.bench.measure import time_interleaved
from tvm_cutlass_byoc.compiling import simulate
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.frontend.carried import files_of
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime.text import embedding

COUNT, BATCH_SIZES, LEAST_COSINE = 20000, (64, 256, 1024), 0.9999
ON_THE_CPU = (
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
AWKWARD = ["", " \t", "Привет, мир", "今日は良い天気ですね。", "مرحبا بالعالم 🙂", "very " * 2000]


def paragraphs():
    for package in ("scipy", "sklearn", "numpy", "sympy", "torch"):
        for path in sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")):
            for docstring in path.read_text(errors="replace").split('"""')[1::2]:
                texts = (" ".join(each.split()) for each in docstring.split("\n\n"))
                yield from (text for text in texts if is_prose(text))


def is_prose(text):
    letters = sum(character.isalpha() or character == " " for character in text)
    return len(text) >= 100 and letters > 0.9 * len(text)


def corpus(count=COUNT):
    """The texts, and queries from the first words of other paragraphs."""
    texts = random.Random(0).sample(list(dict.fromkeys(paragraphs())), count + 200)
    return texts[:count], [" ".join(text.split()[:8]) for text in texts[count:]]


def least_cosine(a, b):
    a, b = (x.astype(float) / np.linalg.norm(x.astype(float), axis=1)[:, None] for x in (a, b))
    return (a * b).sum(1).min()


def seconds(run, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def checkpoint(settings, name):
    """The real MiniLM, or random weights at a checkpoint's sizes with MiniLM's tokenizer."""
    minilm = st.SentenceTransformer(settings.minilm, device="cpu").float()
    if name == "minilm":
        return minilm
    folder, config = settings.work / f"{name}-{os.getpid()}", minilm[0].auto_model.config
    config.num_labels = 1
    model = (
        random_bert("base")
        if name == "base"
        else transformers.BertForSequenceClassification(config)
    )
    for part in (model, minilm.tokenizer):
        part.save_pretrained(folder)
    if name == "reranker":
        return st.CrossEncoder(str(folder), device="cpu", max_length=512)
    layers = modules.Transformer(str(folder), max_seq_length=384), modules.Pooling(768)
    return st.SentenceTransformer(modules=[*layers, modules.Normalize()], device="cpu")


def against(peer, engines, inputs, queries, bars):
    """The peer is timed at each batch size, and `optimize` at the peer's best."""
    peer(inputs[:2000], batch_size=256)
    times = {n: seconds(functools.partial(peer, inputs, batch_size=n), 1) for n in BATCH_SIZES}
    best = min(times, key=times.get)
    yield row(
        f"sentence-transformers at its best batch size, {best}",
        len(inputs) / times[best],
        "texts/s",
    )
    for name, engine in engines.items():
        settings = {"batch_size": best} if name == "optimize" else {}
        run = functools.partial(engine, inputs, **settings)
        first = seconds(run, 1)
        yield row(f"{name}, its first call", len(inputs) / first, "texts/s")
        yield row(f"{name} in bulk", times[best] / seconds(run, 3), "x", at_least=bars[name][0])
    runs = {
        name: lambda run=run, rest=iter(queries): run(next(rest))  # noqa: B008
        for name, run in {"peer": peer, **engines}.items()
    }
    times = {name: each.median_ms for name, each in time_interleaved(runs, rehearse=True).items()}
    yield row("sentence-transformers, one query", times["peer"], "ms")
    for name in engines:
        yield row(f"{name}, one query", times["peer"] / times[name], "x", at_least=bars[name][1])


def embedder(settings, name):
    exact, (texts, queries), folder = checkpoint(settings, name), corpus(), settings.work / name
    imported = from_huggingface(exact, outputs=["sentence_embedding"])
    ours = load(compile_model(*imported, folder, tune=False))
    theirs = copy.deepcopy(exact).half().cuda()
    engines = {"encode": ours.encode, "optimize": optimize(theirs).encode}
    engines["optimize"](queries)
    start = seconds(lambda: optimize(theirs).encode(queries), 1)
    some = [*texts[:2000], *AWKWARD]
    expected = exact.cuda().encode(some)
    yield None
    yield row("optimize and its first call, from the cache", start, "s")
    for title, engine in engines.items():
        yield row(
            f"{title}: one less the least cosine",
            1 - least_cosine(engine(some), expected),
            at_most=1 - LEAST_COSINE,
        )
    yield row("tokens a text", ours._embedder._tokens(texts, "", None).lengths.mean())
    bars = {
        "encode": (10 if name == "minilm" else 5, 15 if name == "minilm" else None),
        "optimize": (1.5, 4),
    }
    yield from against(theirs.encode, engines, texts, queries, bars)
    phrases, least = distinct_phrases(texts), 15_000 if name == "minilm" else None
    yield row("lone queries from 64 threads", queries_a_second(ours, phrases, 64), "/s", least)
    yield row("from one thread", queries_a_second(ours, phrases, 1), "/s")


def distinct_phrases(texts, length=8):
    """No query repeats, since the tokenizer remembers words and would then know them all."""
    cuts = ((words, n) for words in map(str.split, texts) for n in range(0, len(words), length))
    return iter(
        dict.fromkeys(
            " ".join(words[n : n + length]) for words, n in cuts if n + length <= len(words)
        )
    )


def queries_a_second(model, queries, threads, each=200):
    def ask(_):
        return [model.encode(next(queries)) for _ in range(each)]

    with ThreadPoolExecutor(threads) as pool:
        return threads * each / seconds(lambda: list(pool.map(ask, range(threads))), 3)


def reranker(settings):
    exact, (texts, queries) = checkpoint(settings, "reranker"), corpus()
    ours = load(compile_model(*from_huggingface(exact), settings.work / "reranker", tune=False))
    theirs, pairs = exact.half().cuda(), list(zip(itertools.cycle(queries), texts, strict=False))
    engines = {"predict": ours.predict, "optimize": optimize(theirs).predict}
    engines["optimize"](pairs[:500])
    yield None
    for title, engine in engines.items():
        difference = np.abs(engine(pairs[:500]) - theirs.predict(pairs[:500])).max()
        yield row(f"{title}: the largest difference of a score", difference, at_most=5e-3)
    bars = {"predict": (6, None), "optimize": (1.5, 4)}
    yield from against(theirs.predict, engines, pairs, pairs, bars)


def memory(settings):
    """On short texts, after `embedder` has built MiniLM."""
    texts = [text[:60] for text in corpus()[0]]
    yield None
    for count in (200_000, 2_000_000):
        with (path := settings.work / "texts.txt").open("w") as file:
            file.writelines(f"{x}\n" for x in itertools.islice(itertools.cycle(texts), count))
        command = ["embed", settings.work / "minilm", path, "-o", settings.work / "vectors.npy"]
        process = subprocess.Popen([sys.executable, "-m", "tvm_cutlass_byoc", *command])
        peak = 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2]
            peak = max(peak, int((status.split() or [0])[0]) << 10)
            time.sleep(0.05)
        assert np.load(command[-1], mmap_mode="r").shape[0] == count
        yield row(f"peak memory of embed on {count} texts", peak / MIB, "MiB")


def cosines_on_the_cpu():
    texts, passed = [*corpus(26)[0], *AWKWARD], True
    for name in ON_THE_CPU:
        theirs = st.SentenceTransformer(name, device="cpu")
        mod, params = from_huggingface(name, (1, 8), outputs=["sentence_embedding"])
        run = simulate(mod, params, Options(90, tune=False))
        manifest = signature.describe(mod["main"], params, 90)
        files = files_of(mod)
        names = [spec.name for spec in manifest.inputs]
        ours = embedding.Embedder(Path(name), manifest, files).rows(
            lambda x, run=run, names=names: run(**dict(zip(names, x.padded(), strict=True)))[0],
            texts,
            "",
        )
        cosine = least_cosine(ours, theirs.encode(texts))
        print(f"{name}: the least cosine is {cosine:.6f}", flush=True)
        passed &= cosine >= LEAST_COSINE
    return passed


CASES = {
    "minilm": ("embedder", "minilm"),
    "base": ("embedder", "base"),
    "reranker": ("reranker",),
    "memory": ("memory",),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--cosines", action="store_true")
    parser.add_argument("--minilm", default="sentence-transformers/all-MiniLM-L6-v2")
    add_common_arguments(parser, "embedding", case_timeout=300)
    settings = parser.parse_args()
    if settings.cosines:
        return not cosines_on_the_cpu()
    cases = {name: CASES[name] for name in settings.cases}
    return run_jobs("benchmarks.embedding", {}, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())
