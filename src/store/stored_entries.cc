#include "src/store/stored_entries.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <string_view>
#include <utility>

#include "emberkv/detail/table/pool.h"

namespace emberkv::detail {

struct __attribute__((packed)) StoredEntries::Header {
  std::uint32_t seal;  // Of the owner and the key.
  std::uint32_t generation;
  Score score;
  std::uint32_t halvings;
  std::uint32_t pins;
  std::uint32_t epoch;
};

namespace {

std::uint64_t new_owner() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>(1)(random);
}

std::uint32_t seal_of(std::uint64_t owner, Key key) {
  return static_cast<std::uint32_t>(mix_bits(owner ^ mix_bits(static_cast<std::uint64_t>(key))));
}

std::string_view bytes_at(const std::byte* column, std::size_t i, std::size_t bytes) {
  return {reinterpret_cast<const char*>(column) + i * bytes, bytes};
}

void check_page(const Store::Page& page) {
  if (page.values.size() == page.keys.size()) return;
  throw StoreError("a page of the store's scan does not have one value for each key");
}

}  // namespace

StoredEntries::StoredEntries(std::shared_ptr<Store> store, std::uint64_t owner,
                             std::size_t row_bytes, std::size_t state_bytes)
    : owner_(owner != 0 ? owner : new_owner()),
      client_(StoreClient::open(std::move(store), owner_)),
      row_bytes_(row_bytes),
      state_bytes_(state_bytes) {
  const Store::Page first = client_->scan()();
  check_page(first);
  for (std::size_t i = 0; i < first.keys.size(); ++i) header_of(first.keys[i], first.values[i]);
  if (!first.keys.empty()) client_->clear();  // They are from a run that went on after its save.
}

StoredEntries::Header StoredEntries::header_of(Key key, const std::string& value) const {
  Header header{};
  std::memcpy(&header, value.data(), std::min(value.size(), sizeof(header)));
  if (value.size() >= sizeof(header) && header.seal == seal_of(owner_, key)) return header;
  throw StoreError(
      "the store gave a value that this table did not write for key " + std::to_string(key) +
      ". Each table needs an empty store of its own, which gives values in the order of the keys");
}

bool StoredEntries::is_entry(Key key, const std::string& value) const {
  if (value.empty()) return false;
  const Header header = header_of(key, value);
  if (header.generation < cleared_before_) return false;
  const std::size_t without_state = sizeof(header) + row_bytes_;
  if (header.generation < state_since_ ? value.size() < without_state
                                       : value.size() != without_state + state_bytes_) {
    throw StoreError("the store has changed the length of the value of key " + std::to_string(key));
  }
  return true;
}

StoredEntries::Header StoredEntries::dated(Header header) const {
  for (const auto& [generation, dating] : datings_) {
    if (header.generation >= generation || !dating.covers(header.epoch)) continue;
    header.generation = generation;
    header.epoch = dating.date;
  }
  return header;
}

StoredEntry StoredEntries::decode(Key key, const std::string& value, std::uint64_t halvings) const {
  const Header header = header_of(key, value);
  const char* row = value.data() + sizeof(header);
  const Header now = dated(header);
  return {key,
          halved(header.score, static_cast<std::uint32_t>(halvings) - header.halvings),
          header.pins,
          now.epoch,
          std::max<std::uint32_t>(now.generation, state_since_),
          row,
          header.generation < state_since_ ? nullptr : row + row_bytes_};
}

void StoredEntries::copy(const StoredEntry& entry, const Columns& to, std::size_t i) const {
  to.keys[i] = entry.key;
  to.scores[i] = entry.score;
  std::memcpy(to.rows + i * row_bytes_, entry.row, row_bytes_);
  if (to.pins != nullptr) to.pins[i] = entry.pins;
  if (to.epochs != nullptr) to.epochs[i] = entry.epoch;
  if (to.state == nullptr) return;
  if (entry.state == nullptr) {
    std::memset(to.state + i * state_bytes_, 0, state_bytes_);
  } else {
    std::memcpy(to.state + i * state_bytes_, entry.state, state_bytes_);
  }
}

std::uint64_t StoredEntries::fingerprint(const Columns& entries, std::size_t i) const {
  const std::hash<std::string_view> hash;
  const std::uint64_t epoch = entries.epochs != nullptr ? entries.epochs[i] : 0;
  std::uint64_t print = entries.scores[i];
  for (const std::uint64_t part :
       {epoch << 32 | entries.pins[i], hash(bytes_at(entries.rows, i, row_bytes_)),
        hash(bytes_at(entries.state, i, state_bytes_))}) {
    print = mix_bits(print) + part;
  }
  return print != 0 ? print : 1;
}

void StoredEntries::write(const Columns& entries, std::vector<std::size_t> positions,
                          std::uint64_t halvings) {
  if (positions.empty()) return;
  std::sort(positions.begin(), positions.end(),
            [&](std::size_t a, std::size_t b) { return entries.keys[a] < entries.keys[b]; });
  Store::Page page;
  page.values.reserve(positions.size());
  for (const std::size_t i : positions) {
    const Header header{seal_of(owner_, entries.keys[i]),
                        now_,
                        entries.scores[i],
                        static_cast<std::uint32_t>(halvings),
                        entries.pins[i],
                        entries.epochs != nullptr ? entries.epochs[i] : 0};
    page.keys.push_back(entries.keys[i]);
    std::string& value = page.values.emplace_back();
    value.reserve(sizeof(header) + row_bytes_ + state_bytes_);
    value.append(reinterpret_cast<const char*>(&header), sizeof(header));
    value.append(bytes_at(entries.rows, i, row_bytes_))
        .append(bytes_at(entries.state, i, state_bytes_));
  }
  last_written_ = now_;
  client_->write(std::move(page));
}

void StoredEntries::erase(std::vector<Key> keys) {
  for (const auto& baseline : complete_baselines()) {
    baseline->erased.insert(baseline->erased.end(), keys.begin(), keys.end());
    if (baseline->erased.size() > StoreBaseline::kMostErased) *baseline = {0, {}, false};
  }
  std::sort(keys.begin(), keys.end());
  client_->write({std::move(keys), {}});
}

StoredEntries::Cursor StoredEntries::scan(std::uint64_t size, std::uint64_t halvings) {
  struct Scan {
    const StoredEntry* operator()() {
      for (;; ++next) {
        if (next == page.keys.size() && !turn_page()) return nullptr;
        if (owner->is_entry(page.keys[next], page.values[next])) break;
      }
      if (++found > size) fail("more");
      entry = owner->decode(page.keys[next], page.values[next], halvings);
      ++next;
      return &entry;
    }

    bool turn_page() {
      if (pages) page = pages();
      next = 0;
      check_page(page);
      if (!page.keys.empty()) return true;
      pages = nullptr;
      if (found < size) fail(std::to_string(found));
      return false;
    }

    [[noreturn]] void fail(const std::string& count) const {
      throw StoreError("the store should have " + std::to_string(size) +
                       " keys, but its scan gave " + count);
    }

    std::shared_ptr<const StoredEntries> owner;  // It keeps the store open.
    Store::Cursor pages;
    std::uint64_t size;
    std::uint64_t halvings;
    Store::Page page = {};
    std::size_t next = 0;
    std::uint64_t found = 0;
    StoredEntry entry = {};
  };
  return Scan{shared_from_this(), client_->scan(), size, halvings};
}

void StoredEntries::clear() {
  for (const auto& baseline : complete_baselines()) *baseline = {0, {}, false};
  cleared_before_ = ++now_;
  if (last_written_ > 0 || client_->is_stale()) client_->clear();
}

void StoredEntries::renew_state(std::size_t state_bytes) {
  state_bytes_ = state_bytes;
  state_since_ = ++now_;
}

void StoredEntries::date(const Dating& dating) { datings_.emplace_back(++now_, dating); }

std::shared_ptr<StoreBaseline> StoredEntries::begin_baseline() {
  const auto kept = complete_baselines();
  baselines_.assign(kept.begin(), kept.end());
  auto baseline = std::make_shared<StoreBaseline>(StoreBaseline{now_++});
  baselines_.push_back(baseline);
  return baseline;
}

std::vector<std::shared_ptr<StoreBaseline>> StoredEntries::complete_baselines() const {
  std::vector<std::shared_ptr<StoreBaseline>> complete;
  for (const auto& each : baselines_) {
    if (auto baseline = each.lock(); baseline != nullptr && baseline->complete)
      complete.push_back(std::move(baseline));
  }
  return complete;
}

}  // namespace emberkv::detail
