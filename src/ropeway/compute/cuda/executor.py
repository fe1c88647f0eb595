"""Runs batches on the GPU: short ones as CUDA graphs, and the next decode step ahead."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ropeway.compute.batch import NO_PAGE, SAMPLE, Batch, Segment, StepResult
from ropeway.compute.cuda import layout
from ropeway.compute.cuda.device import Gpu
from ropeway.compute.cuda.forward import Forward, lay_out_page
from ropeway.compute.program import Program
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import EngineClosedError
from ropeway.core.request import MAX_TOP_LOGPROBS

ModelT = TypeVar("ModelT")

# Each compiles kernels that no graph has: ragged attention, and the wide tiles of products.
_WARM_UP_TOKEN_COUNTS = (2, layout.MAX_TARGETS + 1)


class _Started(NamedTuple):
    segments: Sequence[Segment]
    wait: Callable[[], NDArray[np.int32]]


class _Ahead(NamedTuple):
    """Its segments have the token ids that were then sampled."""

    row_by_sampling: dict[int, int]
    started: _Started


class CudaExecutor(StepExecutor[ModelT]):
    device = "cuda"
    page_tokens = layout.PAGE_TOKENS
    full_speed_tokens = layout.MAX_ROWS // 2
    runs_ahead = True

    def __init__(
        self,
        model: ModelT,
        program: Program,
        forward: Forward,
        device: Gpu,
        dtype: torch.dtype,
        page_count: int,
    ) -> None:
        self.model = model
        self.page_count = page_count
        self.cache_windows = forward.cache_windows
        self.attention_break_even_tokens = program.attention_break_even_tokens()
        self.short_context_tokens = program.short_context_tokens
        self._max_positions = program.max_positions
        self._device = device
        self._forward: Forward | None = forward
        self._layout = forward.layout
        self._pages = torch.empty(
            (page_count, lay_out_page(program)[1]), dtype=dtype, device=device.torch
        )
        self._ahead: _Ahead | None = None
        self._graphs: dict[layout.Shape, Callable[[], None]] = {}
        for count in layout.REPLAYED_ROW_COUNTS:
            shape = layout.Shape(count, count, count, is_replayed=True)
            device.copy_in(layout.padding(shape), forward.words)
            self._graphs[shape] = device.recorded(partial(forward.run, shape, self._pages))
        for count in _WARM_UP_TOKEN_COUNTS:
            shape = layout.Shape(count, 1, 1)
            device.copy_in(layout.padding(shape), forward.words)
            device.warm_up(partial(forward.run, shape, self._pages))

    def step(self, batch: Batch) -> StepResult:
        ahead, self._ahead = self._ahead, None
        for segment in batch.segments:
            self._check(segment)
        result = StepResult([], [], [])
        if ahead and (rows := _rows_in(ahead, batch.segments)):
            following = self._start_following(batch, rows)
            layout.read_outcomes(batch.segments, ahead.started.wait()[rows], result)
        else:
            passes = [self._start(segments) for segments in self._layout.passes(batch.segments)]
            ends = np.cumsum([len(segment.targets) for segment in batch.segments]) - 1
            following = self._start_following(batch, ends.tolist()) if len(passes) == 1 else None
            for started in passes:
                layout.read_outcomes(started.segments, started.wait(), result)
        if following:
            self._ahead = _with_sampled_tokens(following, batch, result)
        return result

    def read_page(self, page_id: int) -> NDArray[np.uint8]:
        return self._pages[page_id].view(torch.uint8).to("cpu", copy=True).numpy()

    def fill_page(self, page_id: int, read_into: Callable[[memoryview], bool]) -> bool:
        page = self._pages[page_id].view(torch.uint8)
        contents = np.empty(len(page), np.uint8)
        if is_whole := read_into(contents.data):
            page.copy_(torch.from_numpy(contents))
        return is_whole

    def close(self) -> None:
        self._forward = self._ahead = None
        self._graphs.clear()
        self._pages = torch.empty(0)
        self._device.release_unused()

    def _start(self, segments: Sequence[Segment]) -> _Started:
        forward = self._forward
        if forward is None:
            raise EngineClosedError("The executor is closed.")
        shape, words = self._layout.write(segments)
        self._device.copy_in(words, forward.words)
        if shape.is_replayed:
            self._graphs[shape]()
        else:
            forward.run(shape, self._pages)
        return _Started(segments, self._device.copy_out(forward.outcomes[: shape.target_count]))

    def _start_following(self, batch: Batch, outcome_rows: list[int]) -> _Started | None:
        """Its tokens are still being sampled, so it reads them from the outcomes on the device."""
        if not batch.continues or any(s.sampling.needs_history for s in batch.segments):
            return None
        segments = [
            Segment(
                *([~row], s.start_position + len(s.token_ids), s.page_ids, (SAMPLE,), s.sampling),
                is_long=s.is_long,
            )
            for s, row in zip(batch.segments, outcome_rows, strict=True)
        ]
        # One that is about to end may have no page for another token, or no position.
        fitting = [segment for segment in segments if self._has_room(segment)]
        passes = list(self._layout.passes(fitting))
        return self._start(fitting) if len(passes) == 1 else None

    def _has_room(self, segment: Segment) -> bool:
        end = segment.start_position + len(segment.token_ids)
        table_length = -(-end // self.page_tokens) * len(self.cache_windows)
        return end <= self._max_positions and table_length <= len(segment.page_ids)

    def _check(self, segment: Segment) -> None:
        """A bad index would not fail one step, but every later one: CUDA's faults are sticky."""
        token_ids, sampling, start = segment.token_ids, segment.sampling, segment.start_position
        if start < 0 or not self._has_room(segment):
            raise ValueError("position out of range, or too few pages for the tokens")
        if not len(segment.targets) <= len(token_ids) > 0:
            raise ValueError("no tokens, or more targets than tokens")
        if not 0 <= (sampling.top_logprob_count or 0) <= MAX_TOP_LOGPROBS:
            raise ValueError(f"at most {MAX_TOP_LOGPROBS} of the likeliest tokens are reported")
        named = [*token_ids, *segment.history, *sampling.suppressed_ids]
        named += [target for target in segment.targets if target != SAMPLE]
        named += [token_id for token_id, _ in sampling.logit_bias]
        if min(named) < 0 or max(named) >= self._layout.vocab_size:
            raise ValueError("token id out of range")
        if len(segment.page_ids) > self._layout.max_table_words:
            raise ValueError("too many pages")
        count, end_index = len(self.cache_windows), -(-(start + len(token_ids)) // self.page_tokens)
        for group, window in enumerate(self.cache_windows):
            first_index = max(0, start + 1 - window) // self.page_tokens if window else 0
            pages = segment.page_ids[first_index * count + group :: count]
            if NO_PAGE in pages[: end_index - first_index] or not (
                min(pages) >= NO_PAGE and max(pages) < self.page_count
            ):
                raise ValueError("page id out of range")


def _with_sampled_tokens(following: _Started, batch: Batch, result: StepResult) -> _Ahead:
    """A request is known by its `Sampling`, which the segments keep alive."""
    sampled, end = {}, 0
    for segment in batch.segments:
        end += len(segment.targets)
        sampled[id(segment.sampling)] = result.token_ids[end - 1]
    segments = [s._replace(token_ids=[sampled[id(s.sampling)]]) for s in following.segments]
    rows = {id(segment.sampling): row for row, segment in enumerate(segments)}
    return _Ahead(rows, following._replace(segments=segments))


def _rows_in(ahead: _Ahead, segments: Sequence[Segment]) -> list[int] | None:
    """Where each of these segments has been run already, if all have."""
    rows = []
    for segment in segments:
        row = ahead.row_by_sampling.get(id(segment.sampling))
        if row is None or segment.masks or list(segment.targets) != [SAMPLE]:
            return None
        run = ahead.started.segments[row]
        is_same = segment.page_ids is run.page_ids and segment.start_position == run.start_position
        if (
            not is_same
            or list(segment.token_ids) != run.token_ids
            or segment.is_long != run.is_long
        ):
            return None
        rows.append(row)
    return rows
