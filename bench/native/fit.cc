// Row M2: the least free memory with which each trace completes. The rest of the device is filled,
// since allocators do not agree on what a limit covers.
#include "cuda.hpp"
#include "trace.hpp"

namespace {

bool completes(const Trace &trace, const Subject &subject, size_t room) {
  auto allocator = subject.make(trace.streams);
  size_t free, total;
  CUdeviceptr ballast;
  ok(cuMemGetInfo(&free, &total));
  ok(cuMemAlloc(&ballast, free - room));
  bool completed = true;
  try {
    trace.replay(*allocator);
  } catch (const std::exception &) {
    completed = false;
  }
  ok(cuMemFree(ballast));
  return completed;
}

void fit() {
  use_primary_context();
  for (const Subject *subject : Subject::all()) {
    // RMM's resources and CUB's bins are set up here for speed, not to fit.
    if (subject->name != "gpupool" && subject->name != "cuMemAllocAsync" && !subject->name.starts_with("PyTorch")) continue;
    for (const Trace &trace : Trace::all()) {
      auto room = [&](double ratio) { return static_cast<size_t>(ratio * static_cast<double>(trace.peak_live)); };
      double too_little = 1, enough = 1.02;
      while (!completes(trace, *subject, room(enough))) too_little = std::exchange(enough, 2 * enough - 1);
      while (enough - too_little > 0.0051) {
        double middle = (too_little + enough) / 2;
        (completes(trace, *subject, room(middle)) ? enough : too_little) = middle;
      }
      report("M2 room over live, " + trace.name, subject->name, "ratio", {enough});
    }
  }
}

Group group("fit", fit);

}  // namespace
