// What one instruction set's kernels offer, and the plain data that they work on.
//
// The rule behind "same request, same bits": every sum is taken in an order that depends on the
// model and on token positions alone. Tiles, tasks and threads only decide who takes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/block_layout.h"

namespace ropeway {

// Kernels move numbers in 32-bit words: 1 float32, 2 bfloat16, 4 int8 or 8 int4.
using Word = uint32_t;

enum class Format { kFloat32, kBFloat16, kInt8, kInt4, kGrouped, kInt16 };
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kTanh };

// Widths are padded to this, so that no kernel has a tail. It is also the size of the rotation.
inline constexpr int kWidthStep = 64;
inline constexpr int kChunkWords = 16;  // One cache line.
inline constexpr int kPageTokens = 16;
inline constexpr int kMaxHeadDim = 512;
// Attention finishes each block of keys alone and merges the blocks in order.
inline constexpr int kBlockKeys = 256;
inline constexpr int kBlockPages = kBlockKeys / kPageTokens;

// One vector's columns of a grouped matrix, laid out [word][column]. A panel's strips follow one
// another, and each has a type of its own.
struct Strip {
  size_t first_word;
  BlockType type;
};

// Weights, as panels of `panel_columns` outputs laid out [input word][column]. A gated matrix has
// twice the columns, its gate and up vectors alternating, and its per-column arrays hold the gate's
// half and then the other.
//
// Int8 and int4 hold `rotate(weights / input_scales)` and meet
// `rotate((input - input_means) * input_scales)`, where `rotate` is a Hadamard transform. That
// evens out the magnitudes enough for one scale per row on either side, so the inner loop is
// nothing but integer dot products. Both sides are stored in the order of quads.h.
struct MatrixView {
  int input_width;   // padded
  int output_width;  // padded
  bool gated;
  size_t panel_words;  // The mean, where there are strips.
  Word* panels;
  float* biases;
  float* column_scales;
  int32_t* column_offsets;         // Undoes the bias of inputs, where they are held unsigned.
  int32_t* column_winograd_terms;  // Stands in for those in Winograd's products.
  float* input_means;
  float* input_scales;
  const Strip* strips;      // Null but in the grouped format.
  const int* group_places;  // Null, or which of a strip's groups meets each of the input's.
};

// A row of a checkpoint's matrix. Null `values` stand for zeros.
struct SourceRow {
  const void* values;
  bool is_bfloat16;
};

// Rows ready for a product, laid out [tile][chunk][row][word] so that a tile reads one stream.
struct EncodedRows {
  Word* words;
  float* scales;
  int32_t* winograd_terms;  // What Winograd's products take off each output of a row.
  int row_count;
  int rows_per_tile;
  int row_words;
};

inline constexpr int kRankStep = 4;  // Ranks are padded to this.
inline constexpr int kDownRows = 4;

// The ranks that reach `kChunkWords` columns of a matrix.
struct UpChunk {
  size_t first_weight;
  int first_rank;
  int end_rank;
};

// An adapter's factors for one matrix. They meet its inputs after the norm and before any rotation.
// Both are in blocks of `kRankStep` ranks by `kChunkWords` inputs or columns. In bfloat16, two
// ranks share each word, so that widening them moves nothing between lanes.
struct LowRankView {
  int input_width;  // padded
  int rank;         // padded
  bool is_bfloat16;
  const void* down;  // [rank / kRankStep][chunk] blocks
  const void* up;
  const UpChunk* up_chunks;  // In the order of the matrix's per-column arrays.
};

struct LowRankRow {
  const LowRankView* low_rank;  // Null for a row with no adapter.
  float* projected;             // `down` times the row
};

struct DownTask {
  const LowRankView* low_rank;
  const float* inputs;  // Zero-padded rows, one after another.
  int row_count;
  int first_rank;
  int end_rank;
  float* outputs[kDownRows];
};

// Stands in for a gated matrix's activation: with the gate at most `limit` and the other half
// within it either way, `gate * sigmoid(alpha * gate) * (other + 1)`.
struct ClampedGate {
  float limit;
  float alpha;
};

struct Product {
  MatrixView matrix;
  EncodedRows input;
  float* output;
  size_t output_stride;
  Activation activation;
  bool accumulate;
  const LowRankRow* low_rank_rows = nullptr;  // One for each row, if any has an adapter.
  const ClampedGate* clamped_gate = nullptr;
};

struct NormView {
  const float* gains;  // Null for no norm. Both are zero-padded.
  const float* biases;
  float epsilon;
  bool subtract_mean;
};

struct InputRow {
  const float* values;    // Its padding may hold anything.
  const float* upcoming;  // A row to draw into the cache meanwhile.
  int width;
  NormView norm;
};

struct PanelTask {
  int panel;
  int first_tile;
  int end_tile;
  const Word* upcoming;  // The panel that this thread expects next, to draw into the cache.
  size_t upcoming_words;
  Word* unpacked;  // Room for a panel in float32, which the first tile may unpack its own into.
  bool has_spare_adders;
};

inline constexpr int kStreamCount = 4, kMaxStreamRows = 4;

// A panel from each of the streams in which a few rows read a matrix: see streams.h.
struct StreamPanels {
  int first;
  int step;

  __attribute__((always_inline)) int operator[](int stream) const { return first + stream * step; }
};

struct MatrixKernels {
  int weights_per_word;
  int inputs_per_word;
  // `sources` has a row for each per-column index. `scratch` holds `panel_columns + 1` padded rows.
  void (*pack_panel)(const MatrixView&, int panel, const SourceRow* sources, int source_width,
                     float* scratch, Word* packed);
  void (*read_row)(const MatrixView&, int row, float* output);
  // `scratch` holds one padded row.
  void (*encode_row)(const MatrixView&, const InputRow&, const EncodedRows&, int row,
                     float* scratch);
  void (*multiply_panel)(const Product&, const PanelTask&);
  // For rows that fill one tile, of at most `kMaxStreamRows`.
  void (*multiply_streams)(const Product&, const StreamPanels&);
  // For formats that rotate: `encode_row` in two steps, so that threads can share one row. The
  // first takes multiples of `kWidthStep`, and returns the step that those columns alone need.
  float (*rotate_columns)(const MatrixView&, const InputRow&, int first, int end,
                          float* rotated) = nullptr;
  void (*round_rotated)(const MatrixView&, const float* rotated, float step, const EncodedRows&,
                        int row) = nullptr;
};

// For rounding int4 weights with error feedback. Inputs are taken in blocks.
struct FeedbackView {
  int input_width;  // padded
  int block_width;
  size_t row_stride;
  // A row for each input, with the shares that it takes of the errors before it in its block.
  float* shares;
  int sample_count;
  float* samples;  // Rotated rows of inputs, as [panel][sample][input].
};

// In the order of their use. The middle two leave second moments in `shares`, and then the shares.
struct FeedbackKernels {
  void (*store_sample)(const FeedbackView&, int sample, float* padded_row, float weight);
  void (*sum_moments)(const FeedbackView&, int panel);
  void (*factor_moments)(const FeedbackView&, int block, float damping);
  // As MatrixKernels::pack_panel, but `scratch` holds a quarter more rows for each column.
  void (*pack_panel)(const MatrixView&, const FeedbackView&, int panel, const SourceRow* sources,
                     int source_width, float* scratch);
};

// One KV head of one layer. In each page it has keys as [dim word][token], any scales, and then
// values as [token word][dim]: either is the weight side of a product.
struct HeadCache {
  Word* first_page;
  size_t page_stride_words;
  int head_dim;
  int padded_dim;
};

// A query's attention over some keys: `padded_dim` weighted sums, then the top score and the sum
// of weights, in a line of their own.
inline constexpr int kPartialExtraFloats = 16;
inline constexpr int kMaxTaskQueries = 96;
// Room for an encoded query or a partial. The odd line spreads rows over the cache's sets.
inline constexpr int kQueryWords = kMaxHeadDim + kChunkWords;

struct QueryToken {
  int row;
  int position;
  int first_key;
  int end_key;
  // Where tasks share a token's keys, each of its queries has `partial_count` partials. The first
  // holds the blocks before `first_lone_block`, and each of the others one block.
  int first_lone_block;
  int partial_count;
  size_t first_partial;
};

// The queries that share a KV head: query `i` is head `i % size` of token `i / size`.
struct HeadGroup {
  HeadCache cache;
  int size;
  const QueryToken* tokens;
  const float* queries;
  size_t query_stride;
  float* output;
  size_t output_stride;
  float* partials;
  float scale;
  // Null, or what is added to a score, at the key's position less the query's. A line of padding
  // follows the last. It needs a `size` of 1.
  const float* distance_biases;
  const float* sinks;  // Null, or by head: the score of a key whose value is zero.
};

// Queries that have the same pages for these keys. Of a block, it has all that they see or nothing.
struct AttentionTask {
  const int32_t* page_ids;
  int page_id_stride;
  int first_query;
  int query_count;
  int first_key;
  int end_key;
};

struct AttentionKernels {
  int values_per_word;
  int scale_words;  // For each head of a page.
  int dim_step;     // Heads are padded to this.
  void (*store)(const HeadCache&, Word* head_page, int slot, const float* key, const float* value);
  // The upcoming task is drawn into the cache. `scratch` holds twice `kQueryWords` for each query.
  void (*attend)(const HeadGroup&, const AttentionTask&, const HeadGroup& upcoming_group,
                 const AttentionTask& upcoming_task, Word* scratch);
  void (*finish_query)(const HeadGroup&, int query);  // One that has partials.
};

// Some channels of a causal convolution, over consecutive tokens of one request.
struct ConvolutionTask {
  const float* input;
  size_t input_stride;
  float* output;
  size_t output_stride;
  int token_count;
  int channel_count;
  size_t channel_stride;  // From one row of `taps` or `past_inputs` to the next.
  int tap_count;
  const float* taps;  // The last row meets the token's own input.
  const float* biases;
  float* past_inputs;  // `tap_count - 1` rows, oldest first
  Activation activation;
};

// One head of a DeltaRule step, over consecutive tokens of one request.
struct DeltaTask {
  const float* queries;
  const float* keys;
  const float* values;
  size_t heads_stride;
  const float* strengths;
  const float* steps;
  size_t controls_stride;
  float* output;
  size_t output_stride;
  int token_count;
  int key_dim;
  int value_dim;
  float decay_rate;
  float step_bias;
  float* state;  // `key_dim` by the padded `value_dim`, in an order of the kernel's own
};

// Up to kWidthStep channels of a StateSpace step, over consecutive tokens of one request.
struct StateSpaceTask {
  const float* inputs;
  const float* keys;  // Each is followed by its token's query.
  size_t input_stride;
  const float* steps;  // This and the three vectors below start at head 0.
  size_t steps_stride;
  float* output;  // Gets kWidthStep channels, however many there are.
  size_t output_stride;
  int token_count;
  int first_channel;
  int channel_count;
  int head_dim;
  int state_dim;
  const float* decay_rates;
  const float* step_biases;
  const float* skip_gains;
  float* state;  // `state_dim` by kWidthStep, in an order of the kernel's own
};

struct LogitPeak {
  float logit;  // NaN if any logit is.
  int token_id;
};

struct Kernels {
  const char* name;
  int lanes;
  int panel_columns;
  int tile_rows;
  MatrixKernels matrix[6];  // by Format
  FeedbackKernels feedback;
  // Bfloat16 in 12 bits, where that pays. Otherwise `compress_panel` is null.
  MatrixKernels compressed;
  size_t (*compressed_header_words)(int input_width);
  bool (*compress_panel)(const Word* plain, int input_width, Word* compressed);
  AttentionKernels attention[3];  // by Format

  void (*convolve)(const ConvolutionTask&);
  void (*apply_delta_rule)(const DeltaTask&);
  void (*scan_state_space)(const StateSpaceTask&);
  void (*rotate_heads)(float* heads, int head_count, int head_dim, int rotated_dim,
                       const float* cosines_and_sines);
  // RMSNorm of each head. `output` may be `heads`.
  void (*normalize_heads)(const float* heads, int head_count, int head_dim, const float* gains,
                          float epsilon, bool accumulate, float* output);
  void (*normalize_row)(const InputRow&, float* output);  // `output` is a padded row.
  void (*project_down)(const DownTask&);
  void (*multiply)(float* values, const float* factors, int count);
  void (*scale)(float* values, float factor, int count);
  void (*add_scaled)(float* sums, const float* values, float scale, int count);
  void (*cap_logits)(float* logits, int count, float cap);
  LogitPeak (*find_peak)(const float* logits, int padded_count);
  // Writes `exp((logit - peak) * scale)` and returns the sum.
  float (*exponentiate)(const float* logits, int padded_count, float peak, float scale,
                        float* weights);
  // Bare loops that show what the machine can do.
  Word (*read_memory)(const Word* words, size_t count, int stream_count, size_t ahead_words);
  double (*repeat_float_dots)(long rounds);  // These return the operations done.
  double (*repeat_bits16_dots)(long rounds);
  double (*repeat_int8_dots)(long rounds);
  // Whether this processor gives BFloat16Pairs the bits that formats.h says.
  bool (*adds_pairs_in_order)();
};

}  // namespace ropeway
