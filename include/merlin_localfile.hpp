// HierarchicalKV's checkpoint: three files of bare arrays, for the keys, the rows and the scores.
#pragma once

#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>

#include "merlin/types.cuh"

namespace nv::merlin {

template <class K, class V, class S>
class LocalKVFile : public BaseKVFile<K, V, S> {
 public:
  /// `mode` is as for fopen. Returns false, with nothing left open, unless all three files open.
  bool open(const std::string& keys_path, const std::string& values_path,
            const std::string& scores_path, const char* mode) {
    close();
    const auto opens = [&](File& file, const std::string& path) {
      file.reset(std::fopen(path.c_str(), mode));
      return file != nullptr;
    };
    if (opens(keys_, keys_path) && opens(values_, values_path) && opens(scores_, scores_path)) {
      return true;
    }
    close();
    return false;
  }

  void close() noexcept {
    keys_.reset();
    values_.reset();
    scores_.reset();
  }

  /// Throws if the files do not end together, as when one is cut short or `dim` is wrong.
  std::size_t read(std::size_t n, std::size_t dim, K* keys, V* vectors, S* scores) override {
    MERLIN_CHECK(keys_ != nullptr, "LocalKVFile::read: the files are not open");
    const std::size_t key_bytes = read_bytes(keys_, keys, n * sizeof(K));
    const std::size_t value_bytes = read_bytes(values_, vectors, n * dim * sizeof(V));
    const std::size_t score_bytes = read_bytes(scores_, scores, n * sizeof(S));
    const std::size_t count = key_bytes / sizeof(K);
    MERLIN_CHECK(key_bytes == count * sizeof(K) && value_bytes == count * dim * sizeof(V) &&
                     score_bytes == count * sizeof(S),
                 "LocalKVFile::read: the three files hold different numbers of entries at dim " +
                     std::to_string(dim));
    return count;
  }

  /// Returns 0 if anything could not be written.
  std::size_t write(std::size_t n, std::size_t dim, const K* keys, const V* vectors,
                    const S* scores) override {
    MERLIN_CHECK(keys_ != nullptr, "LocalKVFile::write: the files are not open");
    const bool written = write_bytes(keys_, keys, n * sizeof(K)) &&
                         write_bytes(values_, vectors, n * dim * sizeof(V)) &&
                         write_bytes(scores_, scores, n * sizeof(S));
    return written ? n : 0;
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  using File = std::unique_ptr<std::FILE, Close>;

  static std::size_t read_bytes(const File& file, void* to, std::size_t bytes) {
    const std::size_t read = std::fread(to, 1, bytes, file.get());
    MERLIN_CHECK(std::ferror(file.get()) == 0, "LocalKVFile::read: a file cannot be read");
    return read;
  }

  /// It flushes, because close() has no way to report a full disk.
  static bool write_bytes(const File& file, const void* from, std::size_t bytes) {
    return std::fwrite(from, 1, bytes, file.get()) == bytes && std::fflush(file.get()) == 0;
  }

  File keys_;
  File values_;
  File scores_;
};

}  // namespace nv::merlin
