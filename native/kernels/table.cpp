// Compiled once per instruction set, with ROPEWAY_ISA as its name.
#include "kernels/attention.h"
#include "kernels/encoding.h"
#include "kernels/error_feedback.h"
#include "kernels/grouped.h"
#include "kernels/matmul.h"
#include "kernels/packing.h"
#include "kernels/probes.h"
#include "kernels/quad_products.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"
#include "kernels/state_space.h"
#include "kernels/streams.h"

#define ROPEWAY_QUOTE(name) #name
#define ROPEWAY_NAME(name) ROPEWAY_QUOTE(name)

namespace ropeway {
namespace {

#if defined(ROPEWAY_HAS_FIXED_POINT)
using Bits16 = FixedPoint;
#else
using Bits16 = BFloat16;
#endif
#if defined(ROPEWAY_HAS_INT16_DOT)
using Integers16 = Int16;
#else
using Integers16 = BFloat16;  // It is as wide, and no slower here.
#endif

template <class F>
constexpr MatrixKernels kMatrix = {F::kWeightsPerWord, F::kInputsPerWord, pack_panel<F>,
                                   read_row<F>,        encode_row<F>,     multiply_panel<F>,
                                   multiply_streams<F>};

template <class F>
#if defined(ROPEWAY_HAS_PAIR_SUMS)
constexpr auto kMultiplyBytes = multiply_panel_by_quads<F>;
#else
constexpr auto kMultiplyBytes = multiply_panel<F>;
#endif

template <class F>
constexpr MatrixKernels kRotated = {F::kWeightsPerWord,  F::kInputsPerWord, pack_panel<F>,
                                    read_row<F>,         encode_rotated<F>, kMultiplyBytes<F>,
                                    multiply_streams<F>, rotate_columns<F>, round_rotated<F>};

// Matrix::pack_blocks stands in for `pack_panel`, and strips have sizes of their own.
constexpr MatrixKernels kGroupedMatrix = {1,
                                          kGroupValues / kChunkWords,
                                          nullptr,
                                          read_grouped_row,
                                          encode_groups,
                                          multiply_strips,
                                          multiply_grouped_streams};

}  // namespace

namespace ROPEWAY_ISA {

extern const Kernels kKernels = {
    .name = ROPEWAY_NAME(ROPEWAY_ISA),
    .lanes = kLanes,
    .panel_columns = kPanelColumns,
    .tile_rows = kTileRows,
    .matrix = {kMatrix<Float32>, kMatrix<Bits16>, kRotated<Int8>, kRotated<Int4>, kGroupedMatrix,
               kMatrix<Integers16>},
    .feedback = kFeedback,
#if defined(ROPEWAY_CAN_COMPRESS)
    .compressed = {2, Bits16::kInputsPerWord, nullptr, read_compressed_row, encode_row<Bits16>,
                   multiply_compressed_panel, multiply_streams<Compressed<false>, Decompressor>},
    .compressed_header_words = compressed_header_words,
    .compress_panel = compress_panel,
#else
    .compressed = {},
    .compressed_header_words = nullptr,
    .compress_panel = nullptr,
#endif
    .attention = {kAttention<FloatCache<Float32>>, kAttention<FloatCache<BFloat16Pairs>>,
                  kAttention<Int8Cache>},

    .convolve = convolve,
    .apply_delta_rule = apply_delta_rule,
    .scan_state_space = scan_state_space,
    .rotate_heads = rotate_heads,
    .normalize_heads = normalize_heads,
    .normalize_row = normalize_row,
    .project_down = project_down,
    .multiply = multiply,
    .scale = scale,
    .add_scaled = add_scaled,
    .cap_logits = cap_logits,
    .find_peak = find_peak,
    .exponentiate = exponentiate,
    .read_memory = read_memory,
    .repeat_float_dots = repeat_dots<BFloat16>,
    .repeat_bits16_dots = repeat_dots<Bits16>,
    .repeat_int8_dots = repeat_dots<ByteDots>,
    .adds_pairs_in_order = adds_pairs_in_order,
};

}  // namespace ROPEWAY_ISA
}  // namespace ropeway
