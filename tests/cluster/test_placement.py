from ropeway import GenerationRequest
from ropeway.cluster.placement import BLOCK_TOKENS, LOAD_SLACK, Placement

IDLE = {"a": 0, "b": 0, "c": 0}


def new_placement(cache_blocks=100):
    placement = Placement(max_in_flight=16)
    for replica in IDLE:
        placement.add_replica(replica, cache_blocks * BLOCK_TOKENS)
    return placement


def request(*blocks, **fields):
    token_ids = [token_id for token_id in blocks for _ in range(BLOCK_TOKENS)]
    return GenerationRequest(prompt_token_ids=token_ids, **fields)


def test_new_prompts_take_turns_and_known_ones_follow_their_longest_prefix():
    placement = new_placement()
    assert [placement.choose(request(block), IDLE) for block in (1, 2, 3)] == ["a", "b", "c"]
    assert placement.choose(request(1, 7), {"b": 0}) == "b"
    assert placement.choose(request(1, 7, 8), IDLE) == "b"
    assert placement.choose(request(3, 9), IDLE) == "c"
    assert placement.choose(request(3, 9, cache_salt="other"), IDLE) == "a"


def test_an_overloaded_replica_loses_a_prefix_but_not_a_key():
    placement = new_placement()
    assert placement.choose(request(1, prompt_cache_key="k"), IDLE) == "a"
    assert placement.choose(request(1), IDLE | {"a": LOAD_SLACK - 1}) == "a"
    assert placement.choose(request(1), IDLE | {"a": LOAD_SLACK}) != "a"
    assert placement.choose(request(1), {"a": 16, "b": 15}) == "b"
    assert placement.choose(request(2, prompt_cache_key="k"), IDLE | {"a": 100}) == "a"


def test_keys_and_chains_stay_put_as_replicas_come_and_move_only_when_theirs_goes():
    placement = new_placement()
    owners = {key: placement.choose(request(prompt_cache_key=key), IDLE) for key in "uvwxyz"}
    placement.add_replica("d", 1000)
    placement.remove_replica("a")
    loads = {"b": 5, "c": 5, "d": 0}
    for key, owner in owners.items():
        placement.chain(f"after {key}", key)
        for name in (f"after {key}", key):
            chosen = placement.choose(request(prompt_cache_key=name), loads)
            assert chosen == ("d" if owner == "a" else owner)


def test_it_forgets_what_a_replica_must_have_evicted():
    placement = new_placement(cache_blocks=2)
    for block in (1, 2, 3):
        placement.choose(request(block), {"c": 0})
    assert [placement.choose(request(block), IDLE) for block in (2, 1)] == ["c", "a"]
