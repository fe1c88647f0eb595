"""A generation whose replica dies after each possible token, on real engines without Ray."""

import asyncio
import pickle
from dataclasses import replace

import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine
from ropeway.cluster.placement import Placement
from ropeway.core.errors import EngineClosedError
from tests.support.fake_executor import TOKENIZER, FakeExecutor, ScriptedExecutor

pytest.importorskip("ray", reason="The cluster extra is not installed.")

from ropeway.cluster.fleet import Member, ReplicaLostError
from ropeway.cluster.generation import Generation
from ropeway.cluster.messages import Progress, Report


class DyingFleet:
    """Each call is lost after the next of `lifetimes` chunks, while there are any."""

    def __init__(self, engine, *lifetimes):
        self.members = {"only": Member("only")}
        self.placement = Placement(16)
        self.placement.add_replica("only", 0)
        self._engine, self._lifetimes = engine, iter(lifetimes)

    async def candidates(self, avoided):
        return self.members.values()

    async def call(self, member, order, on_answer):
        order, lifetime = pickle.loads(pickle.dumps(order)), next(self._lifetimes, None)
        handle = self._engine.backend.adopt(order.request, "id", order.choice, order.token_ids)
        chunks = [chunk async for chunk in handle]
        on_answer(Progress(chunks[:lifetime], handle.result() if lifetime is None else None))
        if lifetime is not None:
            raise ReplicaLostError


def run(engine, request, *lifetimes):
    seen = []
    generation = Generation(DyingFleet(engine, *lifetimes), "m", request, "id", seen.append)
    result = asyncio.run(generation.run())
    chunks = sorted((c for progress in seen for c in progress.chunks), key=lambda c: c.index)
    return chunks, result.choices, result.usage.completion_tokens, result.prompt_logprobs


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (None, {"n": 3, "max_tokens": 5, "logprobs": 2, "prompt_logprobs": 1, "ignore_eos": True}),
        (None, {"constraint": Constraint(regex="[雨雪]{4}")}),
        ("雨🚡 one EN two END more", {"stop": ["END"], "min_tokens": 2}),
    ],
    ids=["choices", "grammar", "characters and a stop string"],
)
def test_the_client_sees_no_join(script, fields):
    executor = (
        ScriptedExecutor(TOKENIZER.encode(script)) if script else FakeExecutor(vocab_size=1000)
    )
    with InferenceEngine(executor) as engine:
        request = engine.prepare(GenerationRequest("one two", **fields))
        undisturbed = run(engine, request)
        assert any(not chunk.text for chunk in undisturbed[0]) or "n" in fields
        for lifetime in range(len(undisturbed[0])):
            assert run(engine, request, lifetime) == undisturbed
            assert run(engine, request, lifetime, 0)[0] == undisturbed[0]


def test_a_request_is_not_passed_to_every_replica_that_it_kills():
    with InferenceEngine(FakeExecutor()) as engine:
        request = engine.prepare(GenerationRequest(prompt_token_ids=[5], max_tokens=50))
        with pytest.raises(EngineClosedError):
            run(engine, request, *[0] * 10)


class MixedFleet(DyingFleet):
    """Its first member dies after two tokens. Each has the fingerprint that its id starts with."""

    def __init__(self, engine, *ids):
        super().__init__(engine, 2)
        self.placement, self._ids = Placement(16), ids
        self.members = {
            i: Member(i, Report(0, True, False, [], fingerprints={"m": i[0]})) for i in ids
        }
        for id_ in ids:
            self.placement.add_replica(id_, 0)

    async def candidates(self, avoided):
        return [self.members[id_] for id_ in (self._ids[1:] if avoided else self._ids[:1])]

    async def call(self, member, order, on_answer):
        def stamp(progress):
            chunks = [replace(chunk, system_fingerprint=member.id[0]) for chunk in progress.chunks]
            on_answer(replace(progress, chunks=chunks))

        await super().call(member, order, stamp)


@pytest.mark.parametrize(
    ("ids", "expected"), [("a1 b a2 c", "a"), ("a1 a2 b", "a"), ("a1 b", None)]
)
def test_a_replica_with_the_same_fingerprint_goes_on_or_the_answer_has_none(ids, expected):
    with InferenceEngine(FakeExecutor()) as engine:
        request = engine.prepare(
            GenerationRequest(prompt_token_ids=[5], max_tokens=5, ignore_eos=True)
        )
        seen, fleet = [], MixedFleet(engine, *ids.split())
        result = asyncio.run(Generation(fleet, "m", request, "id", seen.append).run())
    assert (result.system_fingerprint, result.seed) == (expected, request.seed)
    assert seen[-1].chunks[-1].system_fingerprint == expected
