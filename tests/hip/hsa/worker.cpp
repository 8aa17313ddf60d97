#include <thread>

#include "standin.h"

Worker::Worker() {
  std::thread([this] {
    while (true) next()();
  }).detach();
}

void Worker::add(std::function<void()> job) {
  Lock lock(mutex_);
  jobs_.push_back(std::move(job));
  added_.notify_one();
}

std::function<void()> Worker::next() {
  Lock lock(mutex_);
  added_.wait(lock, [this] { return !jobs_.empty(); });
  auto job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}
