// Whatever the compiler makes of 128-bit vectors on any processor.
#pragma once

namespace ropeway {
namespace {

// 8 accumulators, which leaves room in 16 registers for unfused products.
constexpr int kTileRows = 2;
constexpr int kPanelVectors = 4;
constexpr int kInt8InputBias = 0;

ROPEWAY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

ROPEWAY_INLINE Ints dot_int8(Ints sums, Words inputs, Words weights) {
  typedef int16_t Shorts __attribute__((vector_size(16)));
  const auto low_bytes = [](Words words) { return (Shorts)(words << 8) >> 8; };
  const auto high_bytes = [](Words words) { return (Shorts)words >> 8; };
  // Two products of at most 127 * 127 fit in 16 bits.
  const Shorts pairs =
      low_bytes(inputs) * low_bytes(weights) + high_bytes(inputs) * high_bytes(weights);
  return sums + ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

ROPEWAY_INLINE Words look_up_nibbles(const int8_t* table, Words nibbles) {
  int8_t bytes[sizeof nibbles];
  store(bytes, nibbles);
  for (int8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

}  // namespace
}  // namespace ropeway
