"""OpenAI's /v1/embeddings for a compiled folder. It needs `pip install aiohttp`.

    python models/embedding_server.py out/minilm --port 8000

It is an example: it asks for no key, and listens on this machine alone.
"""

import argparse
import asyncio
import base64
import functools
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from tvm_cutlass_byoc import CutlassError, load

THREADS = 64  # The requests that wait in these at one time share a batch.


def application(model):
    pool = ThreadPoolExecutor(THREADS)

    async def embeddings(request):
        try:
            body = await request.json()
        except ValueError:
            return refusal("The request is not JSON.")
        texts = body.get("input") if isinstance(body, dict) else None
        if not isinstance(texts, str | list):
            return refusal("The request's input must be a string, or a list of them.")
        if (form := body.get("encoding_format") or "float") not in ("float", "base64"):
            return refusal("The request's encoding_format must be float or base64.")
        texts = [texts] if isinstance(texts, str) else texts
        settings = {"truncate_dim": body.get("dimensions"), "normalize_embeddings": True}
        try:
            encode = functools.partial(model.encode, texts, **settings)
            vectors = await asyncio.get_running_loop().run_in_executor(pool, encode)
        except CutlassError as error:
            return refusal(str(error))
        rows = [
            base64.b64encode(vector.tobytes()).decode() if form == "base64" else vector.tolist()
            for vector in vectors
        ]
        data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(rows)]
        return web.json_response({"object": "list", "model": body.get("model"), "data": data})

    app = web.Application()
    app.router.add_post("/v1/embeddings", embeddings)
    return app


def refusal(message):
    error = {"message": message, "type": "invalid_request_error"}
    return web.json_response({"error": error}, status=400)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a compiled embedding model.")
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    web.run_app(application(load(arguments.folder)), host="127.0.0.1", port=arguments.port)
