// Hardware queues: rings of 64-byte packets, each served in order by its own thread. HIP's streams share them.
#include <atomic>
#include <thread>

#include "standin.h"

namespace {
union Packet {
  uint16_t header;
  hsa_kernel_dispatch_packet_t kernel;
  hsa_barrier_and_packet_t barrier;
  hsa_amd_barrier_value_packet_t value_barrier;
};
static_assert(sizeof(Packet) == 64);

struct Queue : hsa_queue_t {
  std::atomic<uint64_t> written = 0, read = 0;
};

Queue& queue_of(const hsa_queue_t* queue) { return *static_cast<Queue*>(const_cast<hsa_queue_t*>(queue)); }
int type_of(uint16_t header) { return header & 0xff; }
int release_scope_of(uint16_t header) { return (header >> HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE) & 3; }

void run(const Packet& packet) {
  if (release_scope_of(packet.header) == HSA_FENCE_SCOPE_SYSTEM) count("system fences");
  switch (type_of(packet.header)) {
    case HSA_PACKET_TYPE_KERNEL_DISPATCH:
      inject_delay();
      run_kernel(kernel_name(packet.kernel.kernel_object), static_cast<const char*>(packet.kernel.kernarg_address));
      return;
    case HSA_PACKET_TYPE_BARRIER_AND:
      for (hsa_signal_t earlier : packet.barrier.dep_signal) wait_for_zero(earlier);
      return;
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC:
      wait_for(packet.value_barrier.signal, [&barrier = packet.value_barrier](hsa_signal_value_t value) {
        return holds(static_cast<hsa_signal_condition_t>(barrier.cond), value & barrier.mask, barrier.value);
      });
      return;
  }
  unsupported("packet type " + std::to_string(type_of(packet.header)));
}

void serve(Queue* queue) {
  for (uint64_t index = 0;; ++index) {
    Packet& slot = static_cast<Packet*>(queue->base_address)[index % queue->size];
    std::atomic_ref header(slot.header);
    // A writer fills in the header last, and then rings the doorbell.
    wait_for(queue->doorbell_signal, [&](hsa_signal_value_t) { return type_of(header) != HSA_PACKET_TYPE_INVALID; });
    const Packet packet = slot;
    const uint64_t started = nanoseconds();
    run(packet);
    header = HSA_PACKET_TYPE_INVALID;
    queue->read = index + 1;
    complete(packet.barrier.completion_signal, started);  // every type keeps it in the same place
  }
}
}  // namespace

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*)(hsa_status_t, hsa_queue_t*, void*), void*, uint32_t, uint32_t, hsa_queue_t** out) {
  static std::atomic<uint64_t> next_id;
  auto* ring = new (std::align_val_t{sizeof(Packet)}) Packet[size];
  for (uint32_t index = 0; index < size; ++index) ring[index].header = HSA_PACKET_TYPE_INVALID;
  auto* queue = new Queue{{.type = type, .base_address = ring, .doorbell_signal = new_signal(-1), .size = size}};
  queue->id = next_id++;
  std::thread(serve, queue).detach();
  count("queues on " + agent_name(agent));
  return answer<hsa_queue_t*>(out, queue);
}

hsa_status_t hsa_queue_destroy(hsa_queue_t*) { return OK; }  // its thread sleeps from now on
hsa_status_t hsa_amd_queue_set_priority(hsa_queue_t*, hsa_amd_queue_priority_t) { return OK; }

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* queue, uint64_t packets) {
  return queue_of(queue).written.fetch_add(packets);
}

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* queue) { return queue_of(queue).written; }
uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* queue) { return queue_of(queue).read; }
uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* queue) { return queue_of(queue).read; }
