// A signal is a number that can be waited on. Work that finishes takes one from its signal.
#include <algorithm>
#include <chrono>
#include <vector>

#include "standin.h"

namespace {
struct Handler {
  hsa_signal_condition_t condition;
  hsa_signal_value_t reference;
  hsa_amd_signal_handler function;
  void* argument;
};

struct Signal {
  hsa_signal_value_t value;
  uint64_t started = 0, ended = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Handler> handlers;
};

Signal& signal_of(hsa_signal_t handle) { return *reinterpret_cast<Signal*>(handle.handle); }

// As in the real runtime, one thread calls all handlers, and a handler that returns true stays.
void call_later(hsa_signal_t handle, Handler handler, hsa_signal_value_t value) {
  static Worker& caller = *new Worker;
  caller.add([=] {
    if (handler.function(value, handler.argument)) {
      hsa_amd_signal_async_handler(handle, handler.condition, handler.reference, handler.function, handler.argument);
    }
  });
}

void update(hsa_signal_t handle, const std::function<void(Signal&)>& change) {
  Signal& signal = signal_of(handle);
  Lock lock(signal.mutex);
  change(signal);
  std::erase_if(signal.handlers, [&](const Handler& handler) {
    const bool is_due = holds(handler.condition, signal.value, handler.reference);
    if (is_due) call_later(handle, handler, signal.value);
    return is_due;
  });
  signal.changed.notify_all();
}

template <class Times>
hsa_status_t answer_times(hsa_signal_t handle, Times* out) {
  Signal& signal = signal_of(handle);
  Lock lock(signal.mutex);
  return answer(out, Times{signal.started, signal.ended});
}
}  // namespace

bool holds(hsa_signal_condition_t condition, hsa_signal_value_t value, hsa_signal_value_t reference) {
  switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ: return value == reference;
    case HSA_SIGNAL_CONDITION_NE: return value != reference;
    case HSA_SIGNAL_CONDITION_LT: return value < reference;
    default: return value >= reference;
  }
}

hsa_signal_t new_signal(hsa_signal_value_t value) { return {reinterpret_cast<uint64_t>(new Signal{value})}; }

void wait_for(hsa_signal_t handle, const std::function<bool(hsa_signal_value_t)>& is_reached) {
  if (!handle.handle) return;
  Signal& signal = signal_of(handle);
  Lock lock(signal.mutex);
  signal.changed.wait(lock, [&] { return is_reached(signal.value); });
}

void wait_for_zero(hsa_signal_t handle) {
  wait_for(handle, [](hsa_signal_value_t value) { return value == 0; });
}

void complete(hsa_signal_t handle, uint64_t started) {
  if (!handle.handle) return;
  update(handle, [=](Signal& signal) {
    signal.started = started;
    signal.ended = nanoseconds();
    --signal.value;
  });
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*, hsa_signal_t* out) {
  return answer(out, new_signal(value));
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*, uint64_t, hsa_signal_t* out) {
  return answer(out, new_signal(value));
}

// The signal stays, because a packet in another queue may still name it.
hsa_status_t hsa_signal_destroy(hsa_signal_t) { return OK; }

hsa_signal_value_t hsa_signal_load_relaxed(hsa_signal_t handle) {
  Signal& signal = signal_of(handle);
  Lock lock(signal.mutex);
  return signal.value;
}

void hsa_signal_store_screlease(hsa_signal_t handle, hsa_signal_value_t value) {
  update(handle, [=](Signal& signal) { signal.value = value; });
}

void hsa_signal_add_relaxed(hsa_signal_t handle, hsa_signal_value_t amount) {
  update(handle, [=](Signal& signal) { signal.value += amount; });
}

void hsa_signal_store_relaxed(hsa_signal_t handle, hsa_signal_value_t value) { hsa_signal_store_screlease(handle, value); }

void hsa_signal_silent_store_relaxed(hsa_signal_t handle, hsa_signal_value_t value) {
  hsa_signal_store_screlease(handle, value);
}

void hsa_signal_subtract_relaxed(hsa_signal_t handle, hsa_signal_value_t amount) {
  hsa_signal_add_relaxed(handle, -amount);
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t handle, hsa_signal_condition_t condition,
                                             hsa_signal_value_t reference, uint64_t timeout, hsa_wait_state_t) {
  constexpr uint64_t LONGEST = uint64_t{1} << 60;  // "for ever" would overflow the clock
  Signal& signal = signal_of(handle);
  Lock lock(signal.mutex);
  signal.changed.wait_for(lock, std::chrono::nanoseconds(std::min(timeout, LONGEST)),
                          [&] { return holds(condition, signal.value, reference); });
  return signal.value;
}

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t handle, hsa_signal_condition_t condition,
                                          hsa_signal_value_t reference, hsa_amd_signal_handler function, void* argument) {
  update(handle, [=](Signal& signal) { signal.handlers.push_back({condition, reference, function, argument}); });
  return OK;
}

// Times are always taken.
hsa_status_t hsa_amd_profiling_async_copy_enable(bool) { return OK; }
hsa_status_t hsa_amd_profiling_set_profiler_enabled(hsa_queue_t*, int) { return OK; }

hsa_status_t hsa_amd_profiling_get_async_copy_time(hsa_signal_t handle, hsa_amd_profiling_async_copy_time_t* out) {
  return answer_times(handle, out);
}

hsa_status_t hsa_amd_profiling_get_dispatch_time(hsa_agent_t, hsa_signal_t handle,
                                                 hsa_amd_profiling_dispatch_time_t* out) {
  return answer_times(handle, out);
}
