"""The real tensor schedulers, on a clock that the test moves."""

from pathlib import Path

import numpy as np
from google.protobuf import text_format

from ropeway.tensor_models.config.checks import check_config
from ropeway.tensor_models.config.messages import ModelConfig
from ropeway.tensor_models.config.reading import fill_defaults
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.scheduling.sequence_scheduler import SequenceScheduler
from ropeway.tensor_models.scheduling.stateless_scheduler import StatelessScheduler
from ropeway.tensor_models.tensors import from_array, to_array

CONTROLS = """control_input [
  { name: "START" control [{ kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] }] },
  { name: "END" control [{ kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] }] },
  { name: "READY" control [{ kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }] },
  { name: "ID" control [{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }] }
]"""
STATE = 'state [{ input_name: "OLD" output_name: "NEW" data_type: TYPE_INT64 dims: [1] }]'


def row(*values, dtype=np.int64):
    return from_array(np.array([values], dtype))


def seen(request, name):
    """The values that the model is given for one of a request's inputs."""
    return to_array(request.model_inputs[name]).ravel().tolist()


class Rig:
    def __init__(self, text, *, slots=4, instances=1, max_backlog=100, ragged=False, folder="."):
        config = text_format.Parse(text, ModelConfig(name="m", max_batch_size=slots))
        config.input.add(name="X", data_type="TYPE_INT64", dims=[-1], allow_ragged_batch=ragged)
        fill_defaults(config)
        check_config(config)
        if config.HasField("sequence_batching"):
            self.scheduler = SequenceScheduler(
                config,
                instances,
                max_backlog=max_backlog,
                aging_s=0,
                initial_state_dir=Path(folder),
            )
        else:
            self.scheduler = StatelessScheduler(config, instances)
        self.now = 0.0
        self.failed = {}
        self.ended = []
        self.parked = {}

    def send(self, sequence_id=0, flags="", values=(1,), **fields):
        request = Request(
            {"X": row(*values)},
            sequence_id=sequence_id,
            start="S" in flags,
            end="E" in flags,
            arrived_s=self.now,
            **fields,
        )
        self.unpark(sequence_id)
        self.scheduler.submit(request, self.now)
        return request

    def unpark(self, sequence_id):
        if sequence_id in self.parked:
            self.scheduler.sequences.resume(sequence_id, self.parked.pop(sequence_id), self.now)

    def cancel(self, request):
        request.cancelled = True
        self.scheduler.cancel(request, self.now)

    def plan(self, after_s=0.0):
        self.now += after_s
        batches = self.scheduler.plan(self.now)
        if notices := self.scheduler.take_notices():
            for request, error in notices.failed:
                assert request not in self.failed
                self.failed[request] = error
            self.ended += notices.ended
            for sequence_id, state in notices.parked:
                assert sequence_id not in self.parked
                self.parked[sequence_id] = state
        return batches

    def commit(self, batch, rescheduled=(), outputs=None, error=None):
        real = [request for request in batch.requests if request.rows]
        responses = [self.scheduler.record(request, Response(outputs, error)) for request in real]
        self.scheduler.commit(batch, set(rescheduled), self.now)
        return responses

    def step(self, after_s=0.0):
        """Run whatever is due, and give each batch's sequence ids; 0 is padding."""
        batches = self.plan(after_s)
        for batch in batches:
            self.commit(batch)
        return [[request.sequence_id for request in batch.requests] for batch in batches]


def sequence_rig(text="", **options):
    return Rig(f"sequence_batching {{ {text} }}", **options)
