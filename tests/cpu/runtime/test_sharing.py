"""Calls that arrive while another runs become one call, and each keeps its own outcome."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tvm_cutlass_byoc.runtime.text.sharing import SharedCalls


class Stop(BaseException):
    pass


class Worker:
    """Its first call lasts until the others have queued."""

    def __init__(self):
        self.shared, self.batches, self.go = SharedCalls(), [], threading.Event()

    def __call__(self, items, factor):
        self.batches.append(items)
        self.go.wait()
        if "stop" in items:
            raise Stop
        return np.array([int(item) * factor for item in items])

    def outcomes(self, *calls):
        with ThreadPoolExecutor(len(calls)) as pool:
            jobs = []
            for call in calls:
                jobs.append(pool.submit(self.shared.call, self, *call))
                while len(self.shared._queue) < len(jobs):
                    time.sleep(0.001)
            self.go.set()
        assert not self.shared._queue
        return [type(job.exception()) if job.exception() else job.result().tolist() for job in jobs]


def test_waiting_calls_with_equal_settings_are_joined():
    found = (worker := Worker()).outcomes(([1], 2), ([2, 3], 2), ([4], 10), ([5], 2), ([6], 10))
    assert found == [[2], [4, 6], [40], [10], [60]]
    assert worker.batches == [[1], [2, 3, 5], [4, 6]]


def test_a_bad_input_fails_its_own_caller_alone():
    found = Worker().outcomes(([1], 1), ([2], 1), (["x"], 1), ([3], 1), ([4, None], 1))
    assert found == [[1], [2], ValueError, [3], TypeError]


def test_an_interrupted_caller_leaves_its_batch_to_the_next():
    assert Worker().outcomes(([1], 1), (["stop"], 1), ([2], 1), ([3], 1)) == [[1], Stop, [2], [3]]


def test_each_of_many_threads_gets_its_own_rows():
    (worker := Worker()).go.set()

    def keep_calling(seed):
        choices = random.Random(seed)
        for _ in range(100):
            items, factor = choices.sample(range(10**6), 3), choices.choice([1, 2])
            if choices.random() < 0.05:
                with pytest.raises(ValueError, match=f"bad {seed}'"):
                    worker.shared.call(worker, [f"bad {seed}"], factor)
            found = worker.shared.call(worker, items, factor)
            assert found.tolist() == [item * factor for item in items]

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(keep_calling, range(64)))
    assert not worker.shared._queue
