#include "examples/input/csv_lines.h"

namespace example {
namespace {

constexpr std::string_view kCellBounds = ",;|\t\r\n";
constexpr std::string_view kPadding = " \"";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::size_t start_of(std::string_view text) {
  return text.substr(0, kByteOrderMark.size()) == kByteOrderMark ? kByteOrderMark.size() : 0;
}

bool is_in(std::string_view set, char c) { return set.find(c) != std::string_view::npos; }

bool ends_line(std::string_view text, std::size_t i) {
  return text[i] == '\n' || (text[i] == '\r' && text.substr(i, 2) != "\r\n");
}

bool ends_cell(std::string_view text, std::size_t i) {
  const std::size_t next = text.find_first_not_of(' ', i);
  return next == std::string_view::npos || is_in(kCellBounds, text[next]);
}

}  // namespace

std::vector<std::size_t> filled_lines(std::string_view text) {
  std::vector<std::size_t> lines;
  for (std::size_t i = start_of(text), line = 1; i < text.size(); ++i) {
    if (ends_line(text, i)) ++line;
    if (!lines.empty() && lines.back() == line) continue;
    if (!is_in(kCellBounds, text[i]) && !is_in(kPadding, text[i])) lines.push_back(line);
  }
  return lines;
}

Quoting follow_quotes(std::string_view text) {
  Quoting quoting;
  std::optional<std::size_t> opened_on;
  for (std::size_t i = start_of(text), line = 1; i < text.size(); ++i) {
    if (ends_line(text, i)) {
      ++line;
      if (!opened_on) quoting.record_lines.push_back(line);
    }
    if (text[i] != '"') continue;
    if (!opened_on) {
      if (i == start_of(text) || is_in(kCellBounds, text[i - 1])) opened_on = line;
    } else if (text.substr(i, 2) == "\"\"") {
      ++i;
    } else if (ends_cell(text, i + 1)) {
      opened_on.reset();
    } else {
      break;
    }
  }
  quoting.misquoted_line = opened_on;
  return quoting;
}

}  // namespace example
