// A CPU stand-in for libhsa-runtime64, the layer under AMD's HIP runtime. ../standin.py builds it.
//
// HIP talks to this layer much as it would to hardware: it writes packets into queues, and waits on signals.
// Here a thread serves each queue and each copy engine. No GPU instruction is run.
#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

constexpr hsa_status_t OK = HSA_STATUS_SUCCESS;
using Lock = std::unique_lock<std::mutex>;

// Answers one of HSA's "get info" calls.
template <class T>
hsa_status_t answer(void* out, T value) {
  *static_cast<T*>(out) = value;
  return OK;
}

// agents.cpp: agent 1 is the CPU, and the GPUs follow it.
constexpr uint64_t CPU_AGENT = 1;
std::string agent_name(hsa_agent_t agent);
uint64_t nanoseconds();

// memory.cpp
constexpr uint64_t POOL_BYTES = uint64_t{4} << 30;
uint64_t bytes_in_use(hsa_agent_t agent);

// signals.cpp
hsa_signal_t new_signal(hsa_signal_value_t value);
void wait_for(hsa_signal_t signal, const std::function<bool(hsa_signal_value_t)>& is_reached);
void wait_for_zero(hsa_signal_t signal);
bool holds(hsa_signal_condition_t condition, hsa_signal_value_t value, hsa_signal_value_t reference);
void complete(hsa_signal_t signal, uint64_t started);

// code.cpp
std::string kernel_name(uint64_t kernel_object);

// kernels.cpp
void run_kernel(const std::string& name, const char* arguments);

// hooks.cpp: what tests set and read.
int setting(const char* variable, int otherwise);
void count(const std::string& what, uint64_t amount = 1);
void inject_delay();
bool run_test_kernel(void* address);
void forget_test_kernels(char* start, size_t size);
[[noreturn]] void unsupported(const std::string& what);

// A thread that runs jobs in order. Like all state here it is never destroyed, since HIP calls in during exit.
class Worker {
 public:
  Worker();
  void add(std::function<void()> job);

 private:
  std::function<void()> next();

  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::function<void()>> jobs_;
};
