// The records of a CSV file, as DuckDB splits them, each with its line number.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

class BadLine : public std::runtime_error {
 public:
  BadLine(std::size_t line, const std::string& cause)
      : std::runtime_error("line " + std::to_string(line) + ": " + cause) {}
};

struct Record {
  std::size_t line = 0;  ///< Where it starts in the file, counting from 1.
  std::vector<std::string> cells;
};

/// Visits the records in order, titles and header included, but not those of only spaces and
/// separators. Throws std::runtime_error, perhaps after some visits, unless it can read them all.
void for_each_record(const std::string& path, const std::function<void(const Record&)>& visit);

}  // namespace example
