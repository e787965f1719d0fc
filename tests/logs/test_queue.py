"""The queue's rows, on each back end."""

from dataclasses import replace

from logs.jobs import FINISHED, Queue, QueuedJob, State
from logs.records import Budget
from logs.store import open_log
from tests.log_records import RUN, add_long_run

JOB = QueuedJob("a key", "net.onnx", {"seed": 0}, Budget(), home="home", model="/models/net")


def test_a_deleted_job_frees_its_key_and_model_but_not_its_number(new_location):
    with open_log(new_location(), create=True) as log:
        queue, own, other = Queue(log), log.start_run(RUN), add_long_run(log)
        job = queue.add(replace(JOB, run=own.id), capacity=1)
        assert not queue.delete(job.id, FINISHED) and queue.needs_model(JOB.model)
        queue.update(job.id, state=State.DONE)
        assert queue.delete(job.id, FINISHED) and not queue.needs_model(JOB.model)
        assert queue.get(job.id) is None and not queue.update(job.id, state=State.QUEUED)
        assert sum(queue.counts().values()) == 0
        assert queue.runs_without_job(9) == [replace(other, tasks=[])]
        assert log.runs_by_number([own.id]) == {own.id: replace(own, tasks=[])}
        assert queue.add(JOB, capacity=1).id == job.id + 1
