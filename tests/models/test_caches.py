"""The executor's half of cache groups and state slots."""

import numpy as np
import pytest

from ropeway.compute.batch import NO_PAGE, NO_SLOT, Batch
from ropeway.compute.cache_groups import group_caches
from ropeway.compute.program import Program, Value
from tests.support.executor_driver import open_driver

RECURRENT = ["qwen3_5_text", "lfm2", "granitemoehybrid"]
TEXT = list(range(5, 105))


@pytest.fixture
def driver_of(saved_model):
    return lambda case: open_driver(saved_model(case)[0], dtype="bfloat16", kv_cache_tokens=512)


@pytest.mark.parametrize(
    ("windowed_count", "full_count", "windowed_groups", "full_groups"),
    [(0, 32, 0, 1), (32, 0, 1, 0), (22, 4, 6, 1), (52, 10, 11, 2), (13, 12, 4, 3), (0, 0, 0, 0)],
)
def test_layers_are_grouped_into_nearly_full_pages(
    windowed_count, full_count, windowed_groups, full_groups
):
    program = Program(100)
    for window in [7] * windowed_count + [None] * full_count:
        program.attention(Value(3), head_count=1, kv_head_count=1, scale=1, window=window)
    groups = group_caches(program)
    assert groups.windows == (7,) * windowed_groups + (None,) * full_groups
    assert [groups.windows[groups.group_by_op[op]] for op in program.ops] == [
        op.window for op in program.ops
    ]


def test_a_page_is_needed_until_its_last_key_leaves_the_window(driver_of):
    driver, table = driver_of("gemma3_text"), []
    assert driver.executor.cache_windows[0] == 37
    driver.run(Batch([driver.segment(TEXT[:51], 0, table, 0)]))
    step = driver.segment(TEXT[51:52], 51, table, 0)  # It sees positions 15 to 51.
    with pytest.raises(ValueError, match="page id"):
        driver.run(Batch([step._replace(page_ids=[NO_PAGE, *table[1:]])]))
    with pytest.raises(ValueError, match="too few pages"):
        driver.run(Batch([step._replace(page_ids=table[:-1])]))
    driver.run(Batch([step]))
    assert np.isfinite(driver.run(Batch([driver.segment(TEXT[52:53], 52, table, 0)]))).all()
    assert table[0] == NO_PAGE


def test_a_model_without_attention_has_no_pages(driver_of):
    executor = driver_of("lfm2-no-attention").executor
    assert (executor.page_count, executor.cache_windows) == (0, ())
    assert executor.state_slot_count > 0
    assert executor.model.max_model_len == 640


@pytest.mark.parametrize("case", RECURRENT)
def test_a_snapshot_resumes_exactly_here_or_in_another_executor(driver_of, case):
    driver, table = driver_of(case), []
    driver.run(Batch([driver.segment(TEXT[:41], 0, table, 0)]))
    rest = driver.segment(TEXT[41:], 41, table, 0)
    expected = driver.run(Batch([rest], slot_copies=[(0, 1)]))
    assert driver.run(Batch([rest._replace(state_slot=2)], slot_copies=[(1, 2)])) == expected

    other = driver_of(case)
    other.executor.slot_memory[0] = driver.executor.slot_memory[1]
    other.executor.page_memory[: len(table)] = driver.executor.page_memory[table]
    assert other.run(Batch([rest._replace(page_ids=list(range(len(table))))])) == expected


@pytest.mark.parametrize("case", RECURRENT)
def test_wrong_guesses_leave_no_trace(driver_of, case):
    driver, table, start = driver_of(case), [], 0
    [expected] = driver.logprobs([TEXT], [len(TEXT)])
    plain = driver.executor.slot_memory[0].copy()
    for known_count, right_count, wrong_count in [(5, 0, 8), (1, 8, 0), (1, 3, 4), (2, 1, 1)] * 2:
        end = start + known_count + right_count
        wrong = [token_id // 2 for token_id in TEXT[end : end + wrong_count]]
        segment = driver.segment(TEXT[start:end] + wrong, start, table, 0)
        rows = driver.run(Batch([segment._replace(guess_count=right_count + wrong_count)]))
        np.testing.assert_array_equal(rows[: end - start], expected[start:end])
        start = end
    with pytest.raises(ValueError, match="where its state slot stopped"):
        driver.run(Batch([driver.segment(TEXT[:1], start + 2, table, 0)]))
    rest = driver.segment(TEXT[start:], start, table, 0)
    with pytest.raises(ValueError, match="too many guesses"):
        driver.run(Batch([rest._replace(guess_count=driver.executor.max_guess_count + 1)]))
    np.testing.assert_array_equal(driver.run(Batch([rest])), expected[start:])
    np.testing.assert_array_equal(driver.executor.slot_memory[0], plain)


def test_guesses_are_not_parted_where_a_long_batch_is_cut_in_two(driver_of):
    driver, text = driver_of("lfm2-no-attention"), (TEXT * 9)[:305]
    [expected] = driver.logprobs([text], [len(text)], first_target=296)
    tables = [], []
    guessing = driver.segment(text[:304], 0, tables[0], 0, first_target=296)
    other = driver.segment(text[:296], 0, tables[1], 1, first_target=296)
    rows = driver.run(Batch([guessing._replace(guess_count=8), other]))
    rows += driver.run(Batch([driver.segment(text[304:], 304, tables[0], 0)]))
    np.testing.assert_array_equal(rows, expected)


def test_misused_slots_are_refused_and_no_state_changes(driver_of):
    driver, table = driver_of("qwen3_5_text"), []
    [expected] = driver.logprobs([TEXT[:12]], [12])
    driver.run(Batch([driver.segment(TEXT[:10], 0, table, 0)]))
    good, count = driver.segment(TEXT[10:12], 10, table, 0), driver.executor.state_slot_count
    for bad, message in [
        (Batch([good, good._replace(state_slot=NO_SLOT)]), "out of range"),
        (Batch([good, good._replace(state_slot=count)]), "out of range"),
        (Batch([good], slot_copies=[(1, 0), (-1, 1)]), "out of range"),
        (Batch([good, good._replace(start_position=0)]), "share"),
        (Batch([good._replace(start_position=9)]), "where its state slot stopped"),
        (Batch([good._replace(state_slot=1)]), "where its state slot stopped"),
    ]:
        with pytest.raises(ValueError, match=message):
            driver.run(bad)
    np.testing.assert_array_equal(driver.run(Batch([good])), expected[10:])
