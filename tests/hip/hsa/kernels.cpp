// Host code for the kernels with which HIP copies and fills. Each struct is the argument list of one in HIP 6.3.
#include <cstring>

#include "standin.h"

namespace {
struct Copy {
  const char* source;
  char* target;
  uint64_t size;

  void run() const {
    count("bytes copied by a kernel", size);
    std::memmove(target, source, size);
  }
};

// All but `unit` count units, not bytes.
struct CopyRows {
  struct alignas(32) Rectangle {
    uint64_t row_pitch, slice_pitch, start;
    uint64_t offset(uint64_t row, uint64_t slice) const { return start + row * row_pitch + slice * slice_pitch; }
  };
  const char* source;
  char* target;
  Rectangle from, to;
  uint64_t width, rows, slices, unit;

  void run() const {
    for (uint64_t slice = 0; slice < slices; ++slice) {
      for (uint64_t row = 0; row < rows; ++row) {
        std::memmove(target + to.offset(row, slice) * unit, source + from.offset(row, slice) * unit, width * unit);
      }
    }
  }
};

struct Fill {
  char* target;
  const char* pattern;
  uint32_t pattern_units, unit;
  char* end;

  void run() const {
    if (end - target == 1 && run_test_kernel(target)) return;
    const size_t size = pattern_units * unit;
    for (char* place = target; place < end; place += size) std::memcpy(place, pattern, size);
  }
};

// Only the target for the unit in use is set: 1, 2, 4 or 8 bytes.
struct FillRows {
  char* targets[4];
  const char* pattern;
  uint32_t pattern_units;
  uint64_t start, width, rows, pitch;

  void run() const {
    size_t which = 0;
    while (!targets[which]) ++which;
    const size_t unit = size_t{1} << which;
    for (uint64_t row = 0; row < rows; ++row) {
      char* first = targets[which] + (start + row * pitch) * unit;
      for (uint64_t done = 0; done < width; done += pattern_units * unit) {
        std::memcpy(first + done, pattern, pattern_units * unit);
      }
    }
  }
};

template <class Kernel>
void run(const char* arguments) {
  Kernel kernel;
  std::memcpy(&kernel, arguments, sizeof kernel);
  kernel.run();
}
}  // namespace

void run_kernel(const std::string& name, const char* arguments) {
  if (name == "__amd_rocclr_copyBuffer") return run<Copy>(arguments);
  if (name.starts_with("__amd_rocclr_copyBufferRect")) return run<CopyRows>(arguments);
  if (name == "__amd_rocclr_fillBufferAligned") return run<Fill>(arguments);
  if (name == "__amd_rocclr_fillBufferAligned2D") return run<FillRows>(arguments);
  if (name == "__amd_rocclr_initHeap") return;  // for malloc in kernels, of which none runs
  unsupported("the kernel " + name);
}
