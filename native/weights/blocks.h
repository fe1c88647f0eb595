// GGUF's block types: reading their blocks, and laying them out for kernels/grouped.h.
#pragma once

#include "kernels/table.h"

namespace ropeway {

// Rows that are all of one type.
struct Band {
  BlockType type;
  int row_count;
};

// The size of a row in a file. Throws unless the row is a whole number of blocks.
size_t row_bytes(BlockType type, int width);

// The size of a row in a strip.
size_t packed_row_words(BlockType type, int padded_width);

// Both return false if a scale is infinite or NaN.
bool dequantize_row(BlockType type, const uint8_t* blocks, int width, float* values);
bool pack_row(BlockType type, const uint8_t* blocks, int width, Word* words, int word_stride);

}  // namespace ropeway
