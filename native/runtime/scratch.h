// Working memory that grows on demand.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <utility>

namespace ropeway {

template <class Element>
class Scratch {
 public:
  Scratch() = default;
  Scratch(Scratch&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  ~Scratch() { release(); }

  // Room for `count` elements, aligned to a page. Growing discards the contents.
  Element* reserve(size_t count) {
    if (count * sizeof(Element) > bytes_) {
      release();
      // Twice the need, since untouched memory costs nothing and each growth costs page faults.
      const size_t bytes = 2 * count * sizeof(Element);
      void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
      if (data == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
      madvise(data, bytes, MADV_HUGEPAGE);
#endif
      data_ = static_cast<Element*>(data);
      bytes_ = bytes;
    }
    return data_;
  }

  Element* data() const { return data_; }

 private:
  void release() {
    if (data_) munmap(std::exchange(data_, nullptr), std::exchange(bytes_, 0));
  }

  Element* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace ropeway
