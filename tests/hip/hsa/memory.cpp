// Memory pools. All of them give ordinary memory, so the host can read what a real GPU would keep from it.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "standin.h"

namespace {
// Each agent has three pools. The third holds kernel arguments on the CPU, and is a work group's memory on a GPU.
enum PoolKind { COARSE, FINE, SPECIAL, POOL_KINDS };
constexpr size_t PAGE = 4096;

hsa_agent_t owner_of(hsa_amd_memory_pool_t pool) { return {pool.handle / POOL_KINDS}; }
PoolKind kind_of(hsa_amd_memory_pool_t pool) { return static_cast<PoolKind>(pool.handle % POOL_KINDS); }

struct Allocation {
  size_t size;
  hsa_agent_t owner;
};
std::mutex memory_mutex;
auto& allocations = *new std::map<char*, Allocation>;
auto& bytes_by_agent = *new std::map<uint64_t, uint64_t>;
}  // namespace

uint64_t bytes_in_use(hsa_agent_t agent) {
  Lock lock(memory_mutex);
  return bytes_by_agent[agent.handle];
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void*),
                                                void* data) {
  for (PoolKind kind : {COARSE, FINE, SPECIAL}) {
    if (hsa_status_t status = visit({agent.handle * POOL_KINDS + kind}, data)) return status;
  }
  return OK;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute, void* out) {
  constexpr uint32_t FLAGS[POOL_KINDS] = {
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED,
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED | HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT,
  };
  const bool is_group = kind_of(pool) == SPECIAL && owner_of(pool).handle != CPU_AGENT;
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT: return answer(out, is_group ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: return answer(out, FLAGS[kind_of(pool)]);
    case HSA_AMD_MEMORY_POOL_INFO_SIZE: return answer<size_t>(out, is_group ? 64 << 10 : POOL_BYTES);
    default: return answer(out, PAGE);  // granules and alignments
  }
}

// Every GPU may be given access to every pool, over one PCIe link. The CPU reaches only its own.
hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t attribute, void* out) {
  const bool is_own = owner_of(pool).handle == agent.handle;
  if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS) return answer<uint32_t>(out, is_own ? 0 : 1);
  if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS) {
    if (is_own) return answer(out, HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT);
    if (agent.handle == CPU_AGENT) return answer(out, HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED);
    return answer(out, HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT);
  }
  hsa_amd_memory_pool_link_info_t link{};
  link.link_type = HSA_AMD_LINK_INFO_TYPE_PCIE;
  link.numa_distance = 20;
  link.atomic_support_32bit = link.atomic_support_64bit = true;
  return answer(out, link);
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t, void** out) {
  const hsa_agent_t owner = owner_of(pool);
  Lock lock(memory_mutex);
  if (size > POOL_BYTES - bytes_by_agent[owner.handle]) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  allocations[static_cast<char*>(start)] = {size, owner};
  bytes_by_agent[owner.handle] += size;
  count((kind_of(pool) == COARSE ? "coarse bytes on " : "fine bytes on ") + agent_name(owner), size);
  return answer(out, start);
}

// The pages are unmapped, so work that still uses them crashes.
hsa_status_t hsa_amd_memory_pool_free(void* start) {
  Lock lock(memory_mutex);
  auto found = allocations.extract(static_cast<char*>(start));
  if (!found) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  bytes_by_agent[found.mapped().owner.handle] -= found.mapped().size;
  forget_test_kernels(found.key(), found.mapped().size);
  munmap(start, found.mapped().size);
  return OK;
}

hsa_status_t hsa_amd_pointer_info(const void* pointer, hsa_amd_pointer_info_t* info, void* (*)(size_t), uint32_t*,
                                  hsa_agent_t**) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  info->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  Lock lock(memory_mutex);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return OK;
  const auto& [start, allocation] = *std::prev(after);
  if (address >= start + allocation.size) return OK;
  info->type = HSA_EXT_POINTER_TYPE_HSA;
  info->agentBaseAddress = info->hostBaseAddress = start;
  info->sizeInBytes = allocation.size;
  info->agentOwner = allocation.owner;
  return OK;
}

hsa_status_t hsa_amd_memory_lock_to_pool(void* on_host, size_t, hsa_agent_t*, int, hsa_amd_memory_pool_t, uint32_t,
                                         void** on_device) {
  return answer(on_device, on_host);
}

hsa_status_t hsa_amd_memory_unlock(void*) { return OK; }
hsa_status_t hsa_memory_register(void*, size_t) { return OK; }
hsa_status_t hsa_memory_deregister(void*, size_t) { return OK; }
hsa_status_t hsa_amd_agents_allow_access(uint32_t, const hsa_agent_t*, const uint32_t*, const void*) { return OK; }
hsa_status_t hsa_amd_coherency_set_type(hsa_agent_t, hsa_amd_coherency_type_t) { return OK; }
