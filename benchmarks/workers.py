"""Runs a job in a process of its own, so that a crash or a hang loses that job alone.

A job is a generator function. It yields None when it is prepared, waits for its turn, and then
yields its results.
"""

import importlib
import multiprocessing
import os
import time
import traceback

_DONE = "done"


class Failure(Exception):
    pass


class Worker:
    def __init__(self, module, function, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, module, function, arguments))
        self._process.start()
        theirs.close()

    def results(self, seconds):
        """What the job yields until it next waits or ends. Raises Failure, and ends the process."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                ready = self._pipe.poll(max(0, deadline - time.monotonic()))
                message = self._pipe.recv() if ready else Failure(f"no answer in {seconds} s")
            except (EOFError, OSError):
                message = Failure("the process died")
            if message == _DONE or isinstance(message, Failure):
                self.stop()
            if isinstance(message, Failure):
                raise message
            if message in (None, _DONE):
                return
            yield message

    def resume(self):
        self._pipe.send(None)

    def stop(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, module, function, arguments):
    try:
        for message in getattr(importlib.import_module(module), function)(*arguments):
            pipe.send(message)
            if message is None:
                pipe.recv()
        pipe.send(_DONE)
    except Exception:
        pipe.send(Failure(traceback.format_exc(limit=-6)))
    os._exit(0)
