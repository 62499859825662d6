"""`streaming.py PROTOTXT BATCHES` times a net that is one data layer. It also runs under BVLC Caffe's Python 3.6."""

import json
import sys
import time

import caffe

WARM_UP_BATCH_COUNT = 8  # more than either implementation prefetches


def main(model: str, batch_count: str) -> None:
    net = caffe.Net(model, caffe.TRAIN)
    for _ in range(WARM_UP_BATCH_COUNT):
        net._forward(0, 0)  # `forward` would also copy the tops to NumPy arrays, which training does not
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    for _ in range(int(batch_count)):
        net._forward(0, 0)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
