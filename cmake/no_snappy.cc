// conda-forge's static RocksDB names these functions, and has no static Snappy to go with it. A
// DiskStore never compresses, so nothing calls them.
#include <cstddef>
#include <cstdlib>

namespace snappy {

struct CompressionOptions {};

bool GetUncompressedLength(const char*, std::size_t, std::size_t*) { std::abort(); }
std::size_t MaxCompressedLength(std::size_t) { std::abort(); }
void RawCompress(const char*, std::size_t, char*, std::size_t*, CompressionOptions) {
  std::abort();
}
bool RawUncompress(const char*, std::size_t, char*) { std::abort(); }

}  // namespace snappy
