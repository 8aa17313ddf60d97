// Copy engines: one thread for each direction between two agents.
#include <cstring>
#include <map>
#include <vector>

#include "standin.h"

namespace {
std::mutex engines_mutex;
auto& engines = *new std::map<std::string, Worker>;

std::string direction(hsa_agent_t from, hsa_agent_t to) { return "from " + agent_name(from) + " to " + agent_name(to); }

hsa_status_t submit(const char* call, const std::string& way, size_t size, uint32_t waits, const hsa_signal_t* earlier,
                    hsa_signal_t done, std::function<void()> move_bytes) {
  count(std::string(call) + " " + way, size);
  Lock lock(engines_mutex);
  engines[way].add([=, signals = std::vector(earlier, earlier + waits)] {
    for (hsa_signal_t signal : signals) wait_for_zero(signal);
    const uint64_t started = nanoseconds();
    inject_delay();
    move_bytes();
    complete(done, started);
  });
  return OK;
}

char* row_of(const hsa_pitched_ptr_t& block, const hsa_dim3_t& corner, size_t row, size_t slice) {
  return static_cast<char*>(block.base) + corner.x + (corner.y + row) * block.pitch + (corner.z + slice) * block.slice;
}
}  // namespace

hsa_status_t hsa_amd_memory_async_copy(void* target, hsa_agent_t to, const void* source, hsa_agent_t from, size_t size,
                                       uint32_t waits, const hsa_signal_t* earlier, hsa_signal_t done) {
  return submit(__func__, direction(from, to), size, waits, earlier, done, [=] { std::memmove(target, source, size); });
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void* target, hsa_agent_t to, const void* source, hsa_agent_t from,
                                                 size_t size, uint32_t waits, const hsa_signal_t* earlier,
                                                 hsa_signal_t done, hsa_amd_sdma_engine_id_t, bool) {
  return submit(__func__, direction(from, to), size, waits, earlier, done, [=] { std::memmove(target, source, size); });
}

hsa_status_t hsa_amd_memory_async_copy_rect(const hsa_pitched_ptr_t* target, const hsa_dim3_t* target_corner,
                                            const hsa_pitched_ptr_t* source, const hsa_dim3_t* source_corner,
                                            const hsa_dim3_t* range, hsa_agent_t agent, hsa_amd_copy_direction_t,
                                            uint32_t waits, const hsa_signal_t* earlier, hsa_signal_t done) {
  auto move_rows = [to = *target, to_corner = *target_corner, from = *source, from_corner = *source_corner, size = *range] {
    for (size_t slice = 0; slice < size.z; ++slice) {
      for (size_t row = 0; row < size.y; ++row) {
        std::memmove(row_of(to, to_corner, row, slice), row_of(from, from_corner, row, slice), size.x);
      }
    }
  };
  const size_t bytes = size_t{range->x} * range->y * range->z;
  return submit(__func__, "by " + agent_name(agent), bytes, waits, earlier, done, move_rows);
}

hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t, hsa_agent_t, uint32_t* free_engines) {
  return answer<uint32_t>(free_engines, HSA_AMD_SDMA_ENGINE_0 | HSA_AMD_SDMA_ENGINE_1);
}

hsa_status_t hsa_memory_copy(void* target, const void* source, size_t size) {
  std::memmove(target, source, size);
  return OK;
}
