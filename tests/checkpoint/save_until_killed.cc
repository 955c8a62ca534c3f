// Usage: save_until_killed PATH VERSION
// Saves ever later versions of a table. It prints "." as it goes, and "+" after each save.
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "emberkv/checkpoint.h"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  emberkv::HashTable<std::int32_t> table(
      {300, 0, 1, emberkv::Policy::kLru, emberkv::Device::kCpu, -1, 1});
  std::vector<emberkv::Key> keys(table.capacity());
  std::iota(keys.begin(), keys.end(), 0);

  emberkv::SaveOptions options;
  options.chunk_bytes = 3000;
  options.progress = [](auto, auto) { std::cout << '.' << std::flush; };
  for (int version = std::stoi(argv[2]);; ++version) {
    table.insert_or_assign({keys.data(), keys.size()}, std::vector(keys.size(), version).data());
    if (version % 2 == 0) {
      emberkv::save(table, argv[1], options);
    } else {
      emberkv::save_in_background(table, argv[1], options).wait();
    }
    std::cout << '+' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
