// Finds places in the text of a CSV file, for messages. DuckDB numbers no record, and does not say
// where quoting went wrong. Lines count from 1, and end in LF, CRLF or CR.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

namespace example {

/// The lines that hold more than spaces, separators and quotes. Parsing removes nothing else, so a
/// record's cells hold as many such lines as its text in the file does.
std::vector<std::size_t> filled_lines(std::string_view text);

struct Quoting {
  /// The first line with a cell that starts with a quote and does not end with one.
  std::optional<std::size_t> misquoted_line;

  /// Up to there, the lines that do not begin inside quotes: the only ones that DuckDB counts.
  std::vector<std::size_t> record_lines = {1};
};

Quoting follow_quotes(std::string_view text);

}  // namespace example
