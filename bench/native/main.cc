// Runs the groups of benchmarks named on the command line, or all that were linked in.
#include "measure.hpp"

int main(int argc, char **argv) {
  int status = 0;
  for (Group *group : Group::all()) {
    if (argc > 1 && std::find(argv + 1, argv + argc, group->name) == argv + argc) continue;
    auto start = Clock::now();
    try {
      group->run();
    } catch (const std::exception &error) {
      std::fprintf(stderr, "%s failed: %s\n", group->name.c_str(), error.what());
      status = 1;
    }
    std::fprintf(stderr, "%s took %.1f s\n", group->name.c_str(), ns_since(start) / 1e9);
  }
  return status;
}
