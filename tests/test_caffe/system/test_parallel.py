"""The ordered map over forked processes."""

import itertools
import os
import signal
import sys
from contextlib import closing

import cv2
import numpy as np
import pytest

from caffe import CaffeError
from caffe.system import parallel
from caffe.system.parallel import map_in_processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "count_available_cores", lambda: 4)


@pytest.mark.parametrize(("item_count", "is_forked"), [(0, False), (999, False), (1003, True)])
def test_map_in_processes_preserves_order(item_count, is_forked):
    offset = 7
    results = list(map_in_processes(lambda item: (item + offset, os.getpid()), range(item_count)))
    assert [value for value, _ in results] == list(range(7, item_count + 7))
    assert all((process_id != os.getpid()) == is_forked for _, process_id in results)


def test_map_in_processes_stops_workers_on_close():
    with closing(map_in_processes(lambda _: os.getpid(), itertools.count())) as results:
        process_id = next(results)
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)


def test_map_in_processes_supports_opencv_after_parent_use():
    image = np.ones((1000, 1000, 3), np.uint8)
    thread_count = cv2.getNumThreads()
    cv2.GaussianBlur(image, (5, 5), 1)
    results = map_in_processes(lambda _: int(cv2.GaussianBlur(image[:50, :50], (5, 5), 1).max()), range(1000))
    assert list(results) == [1] * 1000
    assert cv2.getNumThreads() == thread_count


def test_map_in_processes_propagates_worker_exception():
    with pytest.raises(ZeroDivisionError):
        list(map_in_processes(lambda item: 1 / (item - 500), range(2000)))


def test_map_in_processes_reports_killed_worker():
    parent_id = os.getpid()

    def kill_worker(item):
        if item == 500 and os.getpid() != parent_id:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(CaffeError, match="a worker process was killed"):
        list(map_in_processes(kill_worker, range(2000)))
