#include <CLI/CLI.hpp>
#include <iostream>

#include "tests/soak/soak.h"

int main(int argc, char** argv) try {
  emberkv::testing::SoakSettings settings;
  bool on_cpu = false;
  CLI::App app("Abuses a table from 16 threads, and checks that it loses no row.");
  app.option_defaults()->always_capture_default();
  app.add_flag("--cpu", on_cpu, "Use the CPU backend");
  app.add_option("--seed", settings.seed);
  app.add_option("--keys", settings.keys, "In all batches together");
  app.add_option("--rounds", settings.rounds, "Each has a new table")->check(CLI::PositiveNumber);
  app.add_option("--capacity-bits", settings.capacity_bits)->check(CLI::Range(10, 28));
  app.add_option("--folder", settings.folder, "For checkpoints")->check(CLI::ExistingDirectory);
  CLI11_PARSE(app, argc, argv);
  if (on_cpu) settings.device = emberkv::Device::kCpu;
  emberkv::testing::soak(settings, std::cout);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
