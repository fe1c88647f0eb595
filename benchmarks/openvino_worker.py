"""Steps OpenVINO GenAI's continuous-batching pipeline. Runs in OpenVINO's own environment.

Usage: openvino_worker.py MODEL_FOLDER [NAME=VALUE ...]

A lower-case name is a field of the scheduler's configuration, any other a device property.
Each line read is a request, `[id, prompt, output_tokens]`. Each line written is one step,
`[time, [[id, new_tokens, finished], ...]]`. There is no HTTP and no detokenizing.
A request for no tokens is answered by a line of the prompt's logprobs.
"""

import json
import os
import select
import sys
import time

import numpy as np
import openvino as ov
import openvino_genai as genai


def load_pipeline(folder, settings):
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    scheduler.enable_prefix_caching = False
    properties = {}
    for name, value in (setting.split("=") for setting in settings):
        if name.islower():
            setattr(scheduler, name, json.loads(value))
        else:
            properties[name] = value
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def add_request(pipeline, request_id, prompt, output_tokens):
    config = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True, do_sample=False)
    return pipeline.add_request(request_id, ov.Tensor(np.array([prompt], dtype=np.int64)), config)


def score(pipeline, prompt):
    config = genai.GenerationConfig(max_new_tokens=0, echo=True)
    handle = pipeline.add_request(0, ov.Tensor(np.array([prompt], dtype=np.int64)), config)
    while pipeline.has_non_finished_requests():
        pipeline.step()
    print(json.dumps(handle.read_all()[0].generated_log_probs[1:]), flush=True)


def step(pipeline, handles):
    pipeline.step()
    stepped_at = time.perf_counter()
    progress = []
    for request_id, handle in list(handles.items()):
        new_tokens = 0
        while handle.can_read():
            new_tokens += sum(len(output.generated_ids) for output in handle.read().values())
        finished = handle.get_status() != genai.GenerationStatus.RUNNING
        if new_tokens or finished:
            progress.append([request_id, new_tokens, finished])
        if finished:
            del handles[request_id]
    print(json.dumps([stepped_at, progress]), flush=True)


def main():
    pipeline = load_pipeline(sys.argv[1], sys.argv[2:])
    handles = {}
    unfinished = b""
    while True:
        while select.select([sys.stdin], [], [], 0 if handles else None)[0]:
            data = os.read(sys.stdin.fileno(), 1 << 20)
            if not data:
                return
            *lines, unfinished = (unfinished + data).split(b"\n")
            for request_id, prompt, output_tokens in map(json.loads, lines):
                if output_tokens:
                    handles[request_id] = add_request(pipeline, request_id, prompt, output_tokens)
                else:
                    score(pipeline, prompt)
        step(pipeline, handles)


if __name__ == "__main__":
    main()
