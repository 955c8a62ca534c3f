#include "examples/input/csv.h"

#include <duckdb.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <regex>
#include <system_error>

#include "examples/input/csv_lines.h"

namespace example {
namespace {

// DuckDB finds the separator. Every cell stays text and every line a record, whatever its length:
// the null string cannot be a cell, so NULL marks only the padding of a short record.
constexpr const char* kQuery = R"(
    FROM read_csv(?, header = false, all_varchar = true, null_padding = true, nullstr = chr(10),
                  allow_quoted_nulls = false, quote = '"', escape = '"', sample_size = -1,
                  parallel = false))";

template <class Handle, void (*Destroy)(Handle*)>
struct Owned {
  Owned() = default;
  ~Owned() { Destroy(&handle); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  Handle handle = {};
};

/// The cells of one file.
class Cells {
 public:
  explicit Cells(const std::string& path) {
    auto& config = config_.handle;
    if (duckdb_create_config(&config) != DuckDBSuccess ||
        duckdb_set_config(config, "autoinstall_known_extensions", "false") != DuckDBSuccess ||
        duckdb_set_config(config, "autoload_known_extensions", "false") != DuckDBSuccess ||
        duckdb_open_ext(nullptr, &database_.handle, config, nullptr) != DuckDBSuccess ||
        duckdb_connect(database_.handle, &connection_.handle) != DuckDBSuccess ||
        duckdb_prepare(connection_.handle, kQuery, &query_.handle) != DuckDBSuccess ||
        duckdb_bind_varchar(query_.handle, 1, path.c_str()) != DuckDBSuccess) {
      throw std::runtime_error("DuckDB could not start");
    }
    duckdb_execute_prepared(query_.handle, &result_.handle);  // error() tells how it went.
  }

  /// Null if there was none.
  const char* error() { return duckdb_result_error(&result_.handle); }

  std::size_t records() { return duckdb_row_count(&result_.handle); }

  std::vector<std::string> of_record(std::size_t record) {
    std::vector<std::string> cells;
    while (cells.size() < duckdb_column_count(&result_.handle)) {
      const duckdb_string cell = duckdb_value_string(&result_.handle, cells.size(), record);
      const std::unique_ptr<char, void (*)(void*)> owner(cell.data, duckdb_free);
      if (cell.data == nullptr) break;
      cells.emplace_back(cell.data, cell.size);
    }
    return cells;
  }

 private:
  Owned<duckdb_config, duckdb_destroy_config> config_;
  Owned<duckdb_database, duckdb_close> database_;
  Owned<duckdb_connection, duckdb_disconnect> connection_;
  Owned<duckdb_prepared_statement, duckdb_destroy_prepare> query_;
  Owned<duckdb_result, duckdb_destroy_result> result_;
};

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

File open_regular_file(const std::string& path) {
  std::error_code error;
  const bool regular = std::filesystem::is_regular_file(path, error);
  if (error) throw std::runtime_error(error.message());
  if (!regular) throw std::runtime_error("not a regular file");
  File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw std::runtime_error(std::generic_category().message(errno));
  return file;
}

/// Keeps the line and the cause, and leaves out advice on options that a user cannot set here.
[[noreturn]] void throw_reworded(const std::string& error, const Quoting& quoting) {
  const auto says = [&](const char* words) { return error.find(words) != std::string::npos; };
  std::string cause = error.substr(0, error.find('\n'));
  if (says("Invalid unicode")) cause = "the text is not UTF-8; save the file as CSV UTF-8";
  if (says("Expected Number of Columns")) cause = "it has more cells than the header";
  if (says("unterminated quote")) cause = "its quotes leave the separator unclear; remove them";
  if (says("Maximum line size")) cause = "it is too long";

  std::smatch record;
  if (!std::regex_search(error, record, std::regex(R"(Error on Line: (\d+))"))) {
    throw std::runtime_error("cannot be read as CSV: " + cause);
  }
  throw BadLine(quoting.record_lines.at(std::stoul(record[1]) - 1), cause);
}

}  // namespace

void for_each_record(const std::string& path, const std::function<void(const Record&)>& visit) {
  // DuckDB reads meaning into a name: as a glob, a URL or key=value columns. This one has none.
  const File file = open_regular_file(path);
  const std::string plain_path = "/proc/self/fd/" + std::to_string(fileno(file.get()));

  std::ifstream stream(plain_path, std::ios::binary);
  const std::string text(std::istreambuf_iterator<char>(stream), {});
  const std::vector<std::size_t> lines = filled_lines(text);

  // DuckDB meets a stray quote with an unrelated error, a wrong separator or the loss of the rest.
  const Quoting quoting = follow_quotes(text);
  if (quoting.misquoted_line) {
    throw BadLine(*quoting.misquoted_line, "a cell starts with a quote, but does not end with one");
  }

  Cells cells(plain_path);
  if (cells.error() != nullptr) throw_reworded(cells.error(), quoting);

  std::size_t lines_read = 0;
  for (std::size_t i = 0, records = cells.records(); i < records; ++i) {
    Record record{0, cells.of_record(i)};
    std::string joined;
    for (const std::string& cell : record.cells) joined += cell;
    const std::size_t height = filled_lines(joined).size();
    if (height == 0) continue;
    record.line = lines.at(lines_read);
    lines_read += height;
    visit(record);
  }
  if (lines_read < lines.size()) {
    throw BadLine(lines[lines_read], "this line could not be split into cells");
  }
}

}  // namespace example
