// The machine that HIP sees: one CPU and STANDIN_GPUS GPUs, which claim to be gfx90a.
#include <hsa/hsa_ven_amd_loader.h>

#include <array>
#include <chrono>
#include <cstring>

#include "standin.h"

namespace {
constexpr char ISA[] = "amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-";
constexpr uint64_t TICKS_PER_SECOND = 1'000'000'000;

hsa_status_t answer_text(void* out, const std::string& text) {
  std::strcpy(static_cast<char*>(out), text.c_str());
  return OK;
}
}  // namespace

std::string agent_name(hsa_agent_t agent) {
  return agent.handle == CPU_AGENT ? "host" : "hip:" + std::to_string(agent.handle - CPU_AGENT - 1);
}

uint64_t nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

hsa_status_t hsa_init() { return OK; }
hsa_status_t hsa_shut_down() { return OK; }
hsa_status_t hsa_status_string(hsa_status_t, const char** text) { return answer(text, "an error of the stand-in"); }

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* out) {
  if (attribute == HSA_SYSTEM_INFO_TIMESTAMP) return answer(out, nanoseconds());
  if (attribute == HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY) return answer(out, TICKS_PER_SECOND);
  return answer(out, false);  // the others ask about optional features
}

hsa_status_t hsa_system_extension_supported(uint16_t, uint16_t, uint16_t, bool* out) { return answer(out, false); }

hsa_status_t hsa_agent_extension_supported(uint16_t, hsa_agent_t, uint16_t, uint16_t, bool* out) {
  return answer(out, false);
}

// HIP asks only for the loader's table.
hsa_status_t hsa_system_get_major_extension_table(uint16_t, uint16_t, size_t size, void* table) {
  std::memset(table, 0, size);
  static_cast<hsa_ven_amd_loader_1_00_pfn_t*>(table)->hsa_ven_amd_loader_query_host_address =
      [](const void* on_device, const void** on_host) { return answer(on_host, on_device); };
  return OK;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void*), void* data) {
  const uint64_t last = CPU_AGENT + setting("STANDIN_GPUS", 2);
  for (uint64_t handle = CPU_AGENT; handle <= last; ++handle) {
    if (hsa_status_t status = visit({handle}, data)) return status;
  }
  return OK;
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t, hsa_status_t (*visit)(hsa_isa_t, void*), void* data) {
  return visit({1}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t, hsa_isa_info_t attribute, void* out) {
  return attribute == HSA_ISA_INFO_NAME_LENGTH ? answer<uint32_t>(out, sizeof ISA) : answer_text(out, ISA);
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* out) {
  static uint32_t flush_registers[2];
  switch (static_cast<int>(attribute)) {
    // Who it is.
    case HSA_AGENT_INFO_DEVICE:
      return answer(out, agent.handle == CPU_AGENT ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_NAME: return answer_text(out, "gfx90a");
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return answer_text(out, "CPU stand-in");
    case HSA_AMD_AGENT_INFO_UUID: return answer_text(out, "GPU-000000000000000" + std::to_string(agent.handle));
    case HSA_AMD_AGENT_INFO_CHIP_ID: return answer<uint32_t>(out, 0x740f);
    case HSA_AMD_AGENT_INFO_BDFID: return answer<uint32_t>(out, agent.handle << 8);
    case HSA_AMD_AGENT_INFO_DRIVER_NODE_ID: return answer<uint32_t>(out, agent.handle - CPU_AGENT);
    case HSA_AMD_AGENT_INFO_ASIC_REVISION:
    case HSA_AMD_AGENT_INFO_DOMAIN: return answer<uint32_t>(out, 0);
    case HSA_AGENT_INFO_VERSION_MAJOR:
    case HSA_AGENT_INFO_VERSION_MINOR: return answer<uint16_t>(out, 1);

    // What it can do. The base profile is that of a GPU with memory of its own.
    case HSA_AGENT_INFO_PROFILE: return answer(out, HSA_PROFILE_BASE);
    case HSA_AGENT_INFO_EXTENSIONS: return answer(out, std::array<uint8_t, 128>{});
    case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES: return answer(out, std::array<uint8_t, 8>{});
    case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES:
    case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS: return answer(out, false);
    case HSA_AMD_AGENT_INFO_HDP_FLUSH: return answer(out, hsa_amd_hdp_flush_t{flush_registers, flush_registers + 1});
    case HSA_AMD_AGENT_INFO_MEMORY_AVAIL: return answer(out, POOL_BYTES - bytes_in_use(agent));
    case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG: return answer<uint32_t>(out, 2);
    case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY: return answer(out, TICKS_PER_SECOND);
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE: return answer<uint32_t>(out, 1 << 17);

    // Sizes that need only be plausible.
    case HSA_AGENT_INFO_CACHE_SIZE: return answer(out, std::array<uint32_t, 4>{16 << 10, 8 << 20});
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM: return answer(out, std::array<uint16_t, 3>{1024, 1024, 1024});
    case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU: return answer<uint32_t>(out, 4);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE:
    case HSA_AMD_AGENT_INFO_CACHELINE_SIZE: return answer<uint32_t>(out, 64);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: return answer<uint32_t>(out, 32);
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE:
    case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY:
    case HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY:
    case HSA_AMD_AGENT_INFO_MEMORY_WIDTH: return answer<uint32_t>(out, 1024);
  }
  unsupported("agent attribute " + std::to_string(attribute));
}
