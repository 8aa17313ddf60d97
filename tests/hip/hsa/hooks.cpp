// What tests set and read. None of it is part of HSA.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "standin.h"

namespace {
std::mutex hooks_mutex;
auto& counts = *new std::map<std::string, uint64_t>;
auto& test_kernels = *new std::map<void*, std::function<void()>>;
}  // namespace

int setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : otherwise;
}

void count(const std::string& what, uint64_t amount) {
  Lock lock(hooks_mutex);
  counts[what] += amount;
}

void inject_delay() {
  static const int microseconds = setting("STANDIN_DELAY_US", 0);
  if (microseconds) usleep(microseconds);
}

bool run_test_kernel(void* address) {
  Lock lock(hooks_mutex);
  auto found = test_kernels.find(address);
  if (found == test_kernels.end()) return false;
  auto kernel = found->second;
  lock.unlock();
  kernel();
  return true;
}

void unsupported(const std::string& what) {
  std::fprintf(stderr, "The HSA stand-in does not support %s.\n", what.c_str());
  std::abort();
}

// A line of "name=total" for each count.
extern "C" const char* standin_counts() {
  thread_local std::string text;
  Lock lock(hooks_mutex);
  text.clear();
  for (const auto& [what, total] : counts) text += what + "=" + std::to_string(total) + "\n";
  return text.c_str();
}

// From now on, a one-byte hipMemsetAsync at this device address calls `kernel(argument)` in its place.
// A null kernel undoes that, as does freeing the memory's whole allocation.
extern "C" void standin_define_kernel(void* address, void (*kernel)(void*), void* argument) {
  Lock lock(hooks_mutex);
  if (kernel) {
    test_kernels[address] = [=] { kernel(argument); };
  } else {
    test_kernels.erase(address);
  }
}

void forget_test_kernels(char* start, size_t size) {
  Lock lock(hooks_mutex);
  test_kernels.erase(test_kernels.lower_bound(start), test_kernels.lower_bound(start + size));
}
