// An adapter's two factors for one matrix, packed for the kernels.
#pragma once

#include "weights/matrix.h"

namespace ropeway {

class LowRank {
 public:
  // `down` is [rank][input] and `up` is [the matrix's stacked row][rank]. Stacked modules have
  // ranks of their own, and the zeros that this leaves in `up` are neither kept nor multiplied.
  LowRank(const Matrix& matrix, SourceRows down, SourceRows up);
  LowRank(const LowRank&) = delete;

  const LowRankView& view() const { return view_; }
  // Draws into the cache the part of `up` for these columns.
  void prefetch(int first_column, int column_count) const;

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };

  template <class Element>
  void pack(const Matrix& matrix, const Element* down, const Element* up, int rank);

  LowRankView view_{};
  std::vector<Line> lines_;
  std::vector<UpChunk> up_chunks_;
};

}  // namespace ropeway
