#include "examples/input/read_ratings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>
#include <string_view>

#include "examples/input/csv.h"

namespace example {
namespace {

// Far beyond any rating scale, and small enough that sums of squares stay finite.
constexpr double kLargestRating = 1e100;

// Cells.

std::string trimmed(const std::string& cell) {
  const std::size_t first = cell.find_first_not_of(" \t");
  if (first == std::string::npos) return "";
  return cell.substr(first, cell.find_last_not_of(" \t") + 1 - first);
}

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  if (text.substr(0, 1) == "+" && text.substr(1, 1) != "-") text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

struct Column {
  std::size_t index;
  std::string name;  // As the file spells it.
};

[[noreturn]] void reject(const Record& record, const Column& column, const std::string& cause) {
  const std::string cell = trimmed(record.cells[column.index]);
  throw BadLine(record.line,
                column.name + (cell.empty() ? " is empty" : " \"" + cell + "\" " + cause));
}

/// Never goes through a double, which would merge ids above 2^53.
emberkv::Key id_in(const Record& record, const Column& column) {
  std::string text = trimmed(record.cells[column.index]);
  // Data frames write 12 as 12.0, but 12.000 may be twelve thousand.
  const std::size_t point = std::min(text.find_first_of(".,"), text.size());
  const std::string decimals = text.substr(std::min(point + 1, text.size()));
  if (decimals == "0" || decimals == "00") text.resize(point);
  const auto id = number_in<emberkv::Key>(text);
  if (!id) reject(record, column, "is not a signed 64-bit integer in plain digits");
  return *id;
}

double value_in(const Record& record, const Column& column) {
  std::string text = trimmed(record.cells[column.index]);
  const std::size_t comma = text.find(',');
  if (comma != std::string::npos) text[comma] = '.';
  const auto value = number_in<double>(text);
  if (!value || !std::isfinite(*value)) reject(record, column, "is not a finite number");
  if (comma != std::string::npos && text.size() - comma == 4) {
    reject(record, column, "may have a decimal or a thousands comma; write it without a comma");
  }
  if (std::abs(*value) > kLargestRating) reject(record, column, "is too large");
  return *value;
}

// The header.

/// Makes "User ID", "user_id" and "userId" alike.
std::string plain_name(const std::string& cell) {
  std::string name;
  for (const unsigned char c : cell) {
    if (std::isalnum(c) != 0) name += static_cast<char>(std::tolower(c));
  }
  return name;
}

std::optional<Column> column_named(const Record& record, const std::vector<std::string>& names) {
  std::optional<Column> found;
  for (std::size_t i = 0; i < record.cells.size(); ++i) {
    if (std::count(names.begin(), names.end(), plain_name(record.cells[i])) == 0) continue;
    const std::string name = trimmed(record.cells[i]);
    if (found) {
      throw BadLine(record.line, "the columns " + found->name + " and " + name +
                                     " mean the same; remove or rename one");
    }
    found = Column{i, name};
  }
  return found;
}

/// The number of cells, less the empty ones at the end.
std::size_t filled_width(const Record& record) {
  std::size_t width = record.cells.size();
  while (width > 0 && trimmed(record.cells[width - 1]).empty()) --width;
  return width;
}

struct Header {
  Column user;
  Column item;
  Column rating;
  std::size_t width;
  std::size_t line;
};

/// Looks for the header, past any titles, and keeps what to say if there is none.
class HeaderSearch {
 public:
  std::optional<Header> try_record(const Record& record) {
    // Beside an id column, one called just "user" or "movie" holds names.
    auto user = column_named(record, {"userid"});
    if (!user) user = column_named(record, {"user"});
    auto item = column_named(record, {"movieid", "itemid"});
    if (!item) item = column_named(record, {"movie", "item"});
    const auto rating = column_named(record, {"rating"});
    if (user && item && rating)
      return Header{*user, *item, *rating, filled_width(record), record.line};

    if (user || item || rating) {
      const std::string missing = !user ? "userId" : !item ? "movieId or itemId" : "rating";
      line_ = record.line;
      cause_ = "the header has no " + missing + " column";
    } else if (std::any_of(record.cells.begin(), record.cells.end(), is_unsplit_header)) {
      line_ = record.line;
      cause_ = "the separator is unclear; use commas, and give each row as many cells as this one";
    } else if (line_ == 0) {
      line_ = record.line;
      cause_ = "expected a header with the columns userId, movieId (or itemId) and rating";
    }
    if (looks_like_data(record)) fail();  // Passing over it as a title would lose a rating.
    return std::nullopt;
  }

  [[noreturn]] void fail() const { throw BadLine(std::max<std::size_t>(line_, 1), cause_); }

 private:
  static bool is_unsplit_header(const std::string& cell) {
    const std::string names = plain_name(cell);
    return names.find("userid") != std::string::npos && names.find("rating") != std::string::npos;
  }

  static bool looks_like_data(const Record& record) {
    const auto is_number = [](const std::string& cell) {
      return number_in<double>(trimmed(cell)).has_value();
    };
    return filled_width(record) >= 3 &&
           std::count_if(record.cells.begin(), record.cells.end(), is_number) >= 2;
  }

  std::size_t line_ = 0;
  std::string cause_ = "the file is empty";
};

// The rows.

Rating rating_in(const Record& record, const Header& header) {
  // With a cell too few or too many, the others may have slid under the wrong names.
  if (record.cells.size() < header.width) {
    throw BadLine(record.line, "it has fewer cells than the header");
  }
  if (filled_width(record) > header.width) {
    throw BadLine(record.line, "it has more cells than the header");
  }
  return {id_in(record, header.user), id_in(record, header.item), value_in(record, header.rating)};
}

Ratings ratings_in(const std::string& path) {
  HeaderSearch search;
  std::optional<Header> header;
  Ratings ratings;
  for_each_record(path, [&](const Record& record) {
    if (header) {
      ratings.push_back(rating_in(record, *header));
    } else {
      header = search.try_record(record);
    }
  });
  if (!header) search.fail();
  if (ratings.empty()) throw BadLine(header->line, "no ratings follow the header");
  return ratings;
}

}  // namespace

Ratings read_ratings(const std::string& path) {
  try {
    return ratings_in(path);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(path + ": " + error.what());
  }
}

}  // namespace example
