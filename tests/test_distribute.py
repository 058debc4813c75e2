"""tf.distribute gives the numbers of one device."""

import json
import os
import socket
import subprocess
import sys

import distributed_job as job
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close


def plain(results):
    return json.loads(job.as_json(results))


@pytest.fixture(scope="module")
def alone():
    return plain(
        {
            "fit": job.with_fit(tf.distribute.get_strategy()),
            "tape": job.with_tape(tf.distribute.get_strategy()),
        }
    )


def test_two_virtual_cpus(alone):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    all_close(plain({"fit": job.with_fit(strategy), "tape": job.with_tape(strategy)}), alone, 1e-4)
    shuffled = [plain(job.with_fit(own, shuffle=True)) for own in (strategy, tf.distribute.get_strategy())]
    all_close(*shuffled, 1e-4)
    for epoch in job.seen(strategy):
        assert sorted(np.concatenate(epoch)) == list(range(9))


def start_workers(folder, *last_arguments):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    workers = []
    for index, arguments in enumerate([(), last_arguments]):
        own = folder / str(index)
        own.mkdir(exist_ok=True)
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": "", "no_proxy": "127.0.0.1"}
        with open(own / "log", "w") as log:
            command = [sys.executable, job.__file__, own, *arguments]
            workers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return workers


def test_two_workers_resume_after_one_is_killed(alone, tmp_path):
    workers = start_workers(tmp_path, "4")  # in the middle of the second epoch
    try:
        assert workers[1].wait(200) == -9, (tmp_path / "1" / "log").read_text()
        workers[0].kill()
        workers[0].wait()
        workers = start_workers(tmp_path)
        for index, worker in enumerate(workers):
            assert worker.wait(200) == 0, (tmp_path / str(index) / "log").read_text()
    finally:
        for worker in workers:
            worker.kill()
    results = [json.loads((tmp_path / str(index) / "results.json").read_text()) for index in range(2)]
    for first, second in zip(*(result.pop("seen") for result in results), strict=True):
        assert len(first) == len(second)
        assert sorted(row for step in first + second for row in step) == list(range(9))
    for result in results:
        all_close(result, {**alone, "fit": {**alone["fit"], "epochs": [1, 2]}}, 1e-4)
