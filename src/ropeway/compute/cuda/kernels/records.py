"""Where kernels find the fields of the records that `layout.py` writes."""

import triton.language as tl

from ropeway.compute import batch
from ropeway.compute.cuda import layout

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
SPLIT_KEYS = tl.constexpr(layout.SPLIT_KEYS)
SAMPLE, NO_TOKEN = tl.constexpr(batch.SAMPLE), tl.constexpr(batch.NO_TOKEN)

ROW_WORDS, TILE_WORDS = tl.constexpr(layout.ROW_WORDS), tl.constexpr(layout.TILE_WORDS)
TOKEN_ID, POSITION, TABLE, IS_LONG = map(tl.constexpr, range(4))
FIRST_ROW, FIRST_QUERY, QUERY_END, FIRST_PARTIAL = map(tl.constexpr, range(4))

TARGET_WORDS = tl.constexpr(layout.TARGET.itemsize // 4)
ROW, TARGET, TOP_COUNT, TOP_K, SHARPNESS, TOP_P, MIN_WEIGHT = map(tl.constexpr, range(7))
MASK, EDITS, EDIT_COUNT, KEY_LOW, KEY_HIGH = map(tl.constexpr, range(7, 12))

OUTCOME_WORDS = tl.constexpr(layout.OUTCOME_WORDS)
