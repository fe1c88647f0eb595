// The module ropeway.compute.cpu._native. Its types are written out in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runner.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ropeway {
namespace {

template <class Element>
using Vector = nb::ndarray<Element, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Tensor = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using OptionalFloats = std::optional<Vector<const float>>;

template <class Element>
std::span<Element> as_span(const Vector<Element>& vector) {
  return {vector.data(), vector.size()};
}

template <class Element>
std::span<Element> as_span(const std::optional<Vector<Element>>& vector) {
  return vector ? as_span(*vector) : std::span<Element>{};
}

template <class Work>
auto without_gil(Cpu& cpu, const Work& work) {
  nb::gil_scoped_release released;
  std::lock_guard lock(cpu.in_use);
  const NodeBinding binding(cpu.pool.node_of(0));
  return work();
}

template <class Value>
void read(nb::handle from, Value& to) {
  to = nb::cast<Value>(from);
}

Sampling read_sampling(nb::handle from) {
  Sampling to;
  read(from.attr("temperature"), to.temperature);
  read(from.attr("top_k"), to.top_k);
  read(from.attr("top_p"), to.top_p);
  read(from.attr("min_p"), to.min_p);
  read(from.attr("seed"), to.seed);
  read(from.attr("choice"), to.choice);
  read(from.attr("top_logprob_count"), to.top_logprob_count);
  read(from.attr("presence_penalty"), to.presence_penalty);
  read(from.attr("frequency_penalty"), to.frequency_penalty);
  read(from.attr("repetition_penalty"), to.repetition_penalty);
  read(from.attr("prompt_length"), to.prompt_length);
  read(from.attr("logit_bias"), to.logit_bias);
  read(from.attr("suppressed_ids"), to.suppressed_ids);
  read(from.attr("suppressed_until"), to.suppressed_until);
  return to;
}

Segment read_segment(nb::handle from, std::vector<Vector<const int32_t>>& borrowed_masks) {
  Segment to;
  read(from[0], to.token_ids);
  read(from[1], to.start_position);
  read(from[2], to.page_ids);
  read(from[3], to.targets);
  to.sampling = read_sampling(nb::object(from[4]));
  read(from[5], to.history);
  read(from[7], to.state_slot);
  read(from[8], to.is_long);
  read(from[13], to.guess_count);
  for (nb::handle mask : nb::object(from[6])) {
    to.masks.emplace_back();
    if (mask.is_none()) continue;
    to.masks.back() = as_span(borrowed_masks.emplace_back(nb::cast<Vector<const int32_t>>(mask)));
  }
  return to;
}

void read_inserts(nb::handle from, Segment& to, std::vector<Table>& borrowed_embeddings) {
  read(from.attr("rotary_lag"), to.rotary_lag);
  for (nb::handle each : nb::object(from.attr("inserts"))) {
    const Table& rows = borrowed_embeddings.emplace_back(nb::cast<Table>(each[1]));
    to.inserts.push_back({nb::cast<int>(each[0]),
                          static_cast<int>(rows.shape(0)),
                          nb::cast<int>(each[2]),
                          nb::cast<bool>(each[3]),
                          {rows.data(), rows.size()}});
  }
}

Runner::Observer read_observer(nb::handle from) {
  if (from.is_none()) return {};
  return [from](int step_index, const std::vector<float>& rows, size_t width) {
    nb::gil_scoped_acquire acquired;
    nb::ndarray<nb::numpy, const float> array(rows.data(), {rows.size() / width, width});
    from(step_index, array.cast(nb::rv_policy::copy));
  };
}

// A runner, with its processor and its program.
struct BoundRunner {
  Cpu& cpu;
  const Program& program;
  Runner runner;

  nb::tuple run(const nb::list& python_segments, const nb::object& python_observer) {
    std::vector<Segment> segments;
    std::vector<Vector<const int32_t>> borrowed_masks;
    std::vector<Table> borrowed_embeddings;
    for (nb::handle segment : python_segments) {
      segments.push_back(read_segment(segment, borrowed_masks));
      read_inserts(segment, segments.back(), borrowed_embeddings);
      if (program.adapter_count) read(segment[10], segments.back().adapter);
    }
    const Runner::Observer observer = read_observer(python_observer);
    nb::list token_ids, logprobs, top_logprobs;
    for (const Outcome& outcome :
         without_gil(cpu, [&] { return runner.run(segments, observer); })) {
      token_ids.append(outcome.token_id);
      logprobs.append(outcome.logprob);
      top_logprobs.append(outcome.top_logprobs);
    }
    return nb::make_tuple(token_ids, logprobs, top_logprobs);
  }

  void run_piece(nb::handle python_segment, std::pair<int, int> steps, std::pair<int, int> rows,
                 const std::vector<Vector<float>>& lasting_buffers) {
    std::vector<Vector<const int32_t>> borrowed_masks;
    std::vector<Table> borrowed_embeddings;
    Segment segment = read_segment(python_segment, borrowed_masks);
    read_inserts(python_segment, segment, borrowed_embeddings);
    read(python_segment[10], segment.adapter);
    Piece piece = {steps.first, steps.second, rows.first, rows.second, {}};
    for (const auto& buffer : lasting_buffers) piece.lasting_buffers.push_back(as_span(buffer));
    without_gil(cpu, [&] { runner.run_piece(segment, piece); });
  }

  nb::bytes run_pooled(const nb::list& python_segments, const nb::object& python_observer) {
    std::vector<Segment> segments;
    std::vector<Vector<const int32_t>> borrowed_masks;
    for (nb::handle segment : python_segments) {
      read(segment[9], segments.emplace_back(read_segment(segment, borrowed_masks)).type_ids);
    }
    const Runner::Observer observer = read_observer(python_observer);
    const auto vectors = without_gil(cpu, [&] { return runner.run_pooled(segments, observer); });
    return nb::bytes(vectors.data(), vectors.size() * sizeof(float));
  }
};

SourceRows read_rows(const Tensor& tensor) {
  const bool is_bfloat16 = tensor.dtype() == nb::dtype<uint16_t>();
  require(is_bfloat16 || tensor.dtype() == nb::dtype<float>(),
          "weights must be float32, or bfloat16 viewed as uint16");
  require(tensor.shape(0) < 1 << 30 && tensor.shape(1) < 1 << 30, "a tensor is too large");
  return {tensor.data(), static_cast<int>(tensor.shape(0)), is_bfloat16};
}

void add_low_rank(Program& program, int adapter, int step, const Tensor& down, const Tensor& up) {
  require(up.shape(1) == down.shape(0), "the factors' ranks differ");
  program.add_low_rank(adapter, step, read_rows(down), down.shape(1), read_rows(up));
}

void pack(Matrix& matrix, Cpu& cpu, const std::vector<Tensor>& tensors,
          const OptionalFloats& biases, const OptionalFloats& input_means,
          const OptionalFloats& input_scales, const ErrorFeedback* feedback) {
  std::vector<SourceRows> sources;
  for (const Tensor& tensor : tensors) {
    require(tensor.shape(1) == size_t(matrix.shape().input_width),
            "a tensor does not fit the matrix");
    sources.push_back(read_rows(tensor));
  }
  without_gil(cpu, [&] {
    matrix.pack(cpu, sources, as_span(biases), as_span(input_means), as_span(input_scales),
                feedback);
  });
}

bool pack_blocks(Matrix& matrix, Cpu& cpu, const std::vector<Vector<const uint8_t>>& tensors,
                 const OptionalFloats& biases) {
  std::vector<std::span<const uint8_t>> sources;
  for (const auto& tensor : tensors) sources.push_back(as_span(tensor));
  return without_gil(cpu, [&] { return matrix.pack_blocks(cpu, sources, as_span(biases)); });
}

bool dequantize(BlockType type, const Vector<const uint8_t>& blocks, int width,
                const Vector<float>& values) {
  const size_t stride = row_bytes(type, width), row_count = blocks.size() / stride;
  require(values.size() == row_count * width, "the values do not fit the blocks");
  bool finite = true;
  for (size_t row = 0; row < row_count; ++row) {
    finite &=
        dequantize_row(type, blocks.data() + row * stride, width, values.data() + row * width);
  }
  return finite;
}

void bind_blocks(nb::module_& module) {
  nb::enum_<BlockType> types(module, "BlockType");
  for (int i = 0; i < kBlockTypeCount; ++i) types.value(kBlockLayouts[i].name, BlockType(i));
  nb::class_<Band>(module, "Band").def(nb::init<BlockType, int>(), "type"_a, "row_count"_a);
  module.def("dequantize", dequantize, "type"_a, "blocks"_a, "width"_a, "values"_a.noconvert());
}

void read_memory(Cpu& cpu, const Vector<const Word>& words, int stream_count,
                 uint16_t ahead_bytes) {
  const size_t share = words.size() / cpu.pool.thread_count();
  require(stream_count > 0 && share / stream_count >= kChunkWords, "too little memory to read");
  without_gil(cpu, [&] {
    cpu.pool.run(cpu.pool.thread_count(), [&](int task, int) {
      cpu.kernels.read_memory(words.data() + task * share, share, stream_count,
                              ahead_bytes / sizeof(Word));
    });
  });
}

template <auto Loop>
double repeat_dots(Cpu& cpu, long rounds) {
  std::atomic<double> operations_per_thread;
  without_gil(cpu, [&] {
    cpu.pool.run(cpu.pool.thread_count(),
                 [&](int, int) { operations_per_thread = (cpu.kernels.*Loop)(rounds); });
  });
  return operations_per_thread * cpu.pool.thread_count();
}

void bind_processor(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  nb::class_<Node>(module, "Node")
      .def(nb::init<int, std::vector<int>, int>(), "id"_a, "cpus"_a, "thread_count"_a);
  nb::class_<LoggedJob>(module, "LoggedJob")
      .def_ro("name", &LoggedJob::name)
      .def_ro("serial_seconds", &LoggedJob::serial_seconds)
      .def_ro("task_seconds", &LoggedJob::task_seconds);
  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int, std::vector<Node>>(), "instruction_set"_a,
           "thread_count"_a, "nodes"_a = std::vector<Node>{})
      .def("start_log", [](Cpu& cpu) { without_gil(cpu, [&] { cpu.pool.start_log(); }); })
      .def("end_log", [](Cpu& cpu) { return without_gil(cpu, [&] { return cpu.pool.end_log(); }); })
      .def_prop_ro("instruction_set", [](const Cpu& cpu) { return cpu.kernels.name; })
      .def_prop_ro("thread_count", [](const Cpu& cpu) { return cpu.pool.thread_count(); })
      .def("read_memory", read_memory, "words"_a, "stream_count"_a, "ahead_bytes"_a)
      .def("repeat_float_dots", repeat_dots<&Kernels::repeat_float_dots>, "rounds"_a)
      .def("repeat_bits16_dots", repeat_dots<&Kernels::repeat_bits16_dots>, "rounds"_a)
      .def("repeat_int8_dots", repeat_dots<&Kernels::repeat_int8_dots>, "rounds"_a);
}

void bind_matrix(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBFloat16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("int16", Format::kInt16);
  nb::class_<MatrixShape>(module, "MatrixShape")
      .def(nb::init<Format, int, int, bool>(), "format"_a, "input_width"_a, "output_width"_a,
           "gated"_a)
      .def_static(
          "grouped",
          [](std::vector<Band> bands, int input_width, int output_width, bool gated,
             std::vector<int> places) {
            return MatrixShape{Format::kGrouped, input_width, output_width, gated, bands, places};
          },
          "bands"_a, "input_width"_a, "output_width"_a, "gated"_a, "group_places"_a)
      .def_prop_ro("is_int4",
                   [](const MatrixShape& shape) { return shape.format == Format::kInt4; })
      .def_prop_ro("is_grouped", [](const MatrixShape& shape) { return !shape.bands.empty(); })
      .def("byte_count", [](const MatrixShape& shape, const Cpu& cpu) {
        return Matrix::byte_count(cpu.kernels, shape);
      });
  nb::class_<ErrorFeedback>(module, "ErrorFeedback")
      .def(
          "__init__",
          [](ErrorFeedback* self, Cpu& cpu, const Vector<const float>& samples, int input_width,
             const Vector<const float>& weights, float damping) {
            without_gil(cpu, [&] {
              new (self)
                  ErrorFeedback(cpu, as_span(samples), input_width, as_span(weights), damping);
            });
          },
          "cpu"_a, "samples"_a, "input_width"_a, "weights"_a, "damping"_a);
  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Cpu& cpu, const MatrixShape& shape,
             const Vector<uint8_t>& memory) {
            new (self) Matrix(cpu.kernels, shape, as_span(memory));
          },
          "cpu"_a, "shape"_a, "memory"_a.noconvert(), nb::keep_alive<1, 4>())
      .def("restore", &Matrix::restore)
      .def(
          "place_on_nodes",
          [](const Matrix& matrix, Cpu& cpu) {
            return without_gil(cpu, [&] { return place_on_nodes(cpu.pool, matrix); });
          },
          "cpu"_a)
      .def("pack_blocks", pack_blocks, "cpu"_a, "tensors"_a, "biases"_a = nb::none())
      .def("pack", pack, "cpu"_a, "tensors"_a, "biases"_a = nb::none(),
           "input_means"_a = nb::none(), "input_scales"_a = nb::none(), "feedback"_a = nb::none());
}

void bind_steps(nb::module_& module) {
  using Floats = std::vector<float>;
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("tanh", Activation::kTanh);
  nb::enum_<Pooling>(module, "Pooling")
      .value("first", Pooling::kFirst)
      .value("mean", Pooling::kMean)
      .value("max", Pooling::kMax);
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<int, int, Pooling>(), "input"_a, "output"_a, "mode"_a);
  nb::class_<Embed>(module, "Embed")
      .def(nb::init<std::shared_ptr<Matrix>, int, bool, bool, float, bool>(), "table"_a, "output"_a,
           "by_position"_a, "accumulate"_a, "scale"_a, "by_type"_a = false);
  nb::class_<Angles>(module, "Angles")
      .def(nb::init<Floats, float, int, std::optional<Floats>, std::vector<int>>(), "frequencies"_a,
           "scale"_a, "output"_a, "long_frequencies"_a = nb::none(), "axes"_a = std::vector<int>{});
  nb::class_<Given>(module, "Given").def(nb::init<int>(), "output"_a);
  nb::class_<Norm>(module, "Norm")
      .def(nb::init<Floats, Floats, float, bool>(), "gains"_a, "biases"_a, "epsilon"_a,
           "subtract_mean"_a);
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<std::shared_ptr<Matrix>, int, int, std::optional<Norm>, Activation, bool>(),
           "matrix"_a, "input"_a, "output"_a, "norm"_a.none(), "activation"_a, "accumulate"_a);
  nb::class_<QueryGrowth>(module, "QueryGrowth")
      .def(nb::init<float, int>(), "rate"_a, "period_tokens"_a);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<int, int, std::optional<int>, int, int, int, float, int, std::optional<Norm>,
                    std::optional<Norm>, bool, Floats, int, std::optional<Norm>, Floats,
                    std::optional<QueryGrowth>, std::optional<int>>(),
           "input"_a, "output"_a, "angles"_a.none(), "head_count"_a, "kv_head_count"_a,
           "head_dim"_a, "scale"_a, "cache_group"_a, "query_norm"_a.none(), "key_norm"_a.none(),
           "is_causal"_a = true, "distance_biases"_a = Floats{}, "reach"_a = 0,
           "value_norm"_a = nb::none(), "sinks"_a = Floats{}, "query_growth"_a = nb::none(),
           "source"_a = nb::none());
  nb::class_<Normalize>(module, "Normalize")
      .def(nb::init<int, int, Norm, bool>(), "input"_a, "output"_a, "norm"_a, "accumulate"_a);
  nb::class_<Multiply>(module, "Multiply")
      .def(nb::init<int, int, int>(), "input"_a, "output"_a, "first_column"_a = 0);
  nb::class_<Scale>(module, "Scale").def(nb::init<int, float>(), "output"_a, "factor"_a);
  nb::class_<StateSpace>(module, "StateSpace")
      .def(nb::init<int, int, int, int, Floats, Floats, Floats>(), "input"_a, "steps"_a, "output"_a,
           "state_dim"_a, "decay_rates"_a, "step_biases"_a, "skip_gains"_a);
  nb::class_<ClampedGate>(module, "ClampedGate")
      .def(nb::init<float, float>(), "limit"_a, "alpha"_a);
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<int, int, int, std::vector<Linear>, std::vector<Linear>, int, bool, bool,
                    Floats, Floats, std::optional<ClampedGate>, bool>(),
           "input"_a, "scores"_a, "output"_a, "expansions"_a, "contractions"_a, "active_count"_a,
           "renormalize"_a, "softmax"_a, "selection_biases"_a, "scales"_a, "clamped_gate"_a.none(),
           "accumulate"_a);
  nb::class_<Convolution>(module, "Convolution")
      .def(nb::init<int, int, int, Floats, Floats, Activation>(), "input"_a, "output"_a,
           "tap_count"_a, "taps"_a, "biases"_a, "activation"_a);
  nb::class_<DeltaRule>(module, "DeltaRule")
      .def(nb::init<int, int, int, int, int, int, Floats, Floats>(), "input"_a, "controls"_a,
           "output"_a, "key_head_count"_a, "key_dim"_a, "value_dim"_a, "decay_rates"_a,
           "step_biases"_a);
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, const Cpu& cpu, std::vector<int> widths, std::vector<Step> steps,
             std::vector<std::optional<int>> windows) {
            new (self)
                Program(cpu.kernels, std::move(widths), std::move(steps), std::move(windows));
          },
          "cpu"_a, "buffer_widths"_a, "steps"_a, "cache_windows"_a)
      .def_rw("logit_cap", &Program::logit_cap)
      .def("add_low_rank", add_low_rank, "adapter"_a, "step"_a, "down"_a, "up"_a)
      .def("state_slot_bytes", RecurrentState::slot_bytes)
      .def("page_bytes", PagedAttention::page_bytes, "kv_format"_a);
  module.def("row_stride", row_stride, "width"_a);
  nb::class_<BoundRunner>(module, "Runner")
      .def(
          "__init__",
          [](BoundRunner* self, Cpu& cpu, const Program& program, Format kv_format,
             const Vector<uint8_t>& kv_memory, const std::optional<Vector<uint8_t>>& state_memory) {
            new (self) BoundRunner{
                cpu, program,
                Runner(cpu, program, kv_format, as_span(kv_memory), as_span(state_memory))};
          },
          "cpu"_a, "program"_a, "kv_format"_a, "kv_memory"_a.noconvert(),
          "state_memory"_a.noconvert() = nb::none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
          nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>())
      .def("run", &BoundRunner::run, "segments"_a, "observer"_a = nb::none())
      .def("run_piece", &BoundRunner::run_piece, "segment"_a, "steps"_a, "rows"_a,
           "lasting_buffers"_a.noconvert())
      .def("run_pooled", &BoundRunner::run_pooled, "segments"_a, "observer"_a = nb::none());
}

}  // namespace
}  // namespace ropeway

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // An engine left open at exit is not the user's concern.
  module.attr("PAGE_TOKENS") = ropeway::kPageTokens;
  module.attr("MAX_STATE_GUESSES") = ropeway::RecurrentState::kMaxGuesses;
  module.attr("KERNEL_VERSION") = ropeway::kernel_version();
  module.attr("MAX_HEAD_DIM") = ropeway::kMaxHeadDim;
  ropeway::bind_processor(module);
  ropeway::bind_blocks(module);
  ropeway::bind_matrix(module);
  ropeway::bind_steps(module);
  ropeway::bind_program(module);
}
