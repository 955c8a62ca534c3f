#include "src/store/client.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace emberkv {

void Store::clear() {
  const Cursor cursor = scan();
  for (Page page = cursor(); !page.keys.empty(); page = cursor()) {
    std::sort(page.keys.begin(), page.keys.end());
    erase(page.keys);
  }
}

}  // namespace emberkv

namespace emberkv::detail {
namespace {

/// Calls visit(i, j) wherever first[i] == second[j].
template <class Visit>
void for_each_shared(const Store::Keys& first, const Store::Keys& second, const Visit& visit) {
  for (std::size_t i = 0, j = 0; i < first.size() && j < second.size();) {
    const Key a = first[i];
    const Key b = second[j];
    if (a == b) visit(i, j);
    i += a <= b ? 1 : 0;
    j += b <= a ? 1 : 0;
  }
}

Store::Keys keys_at(const Store::Keys& keys, const std::vector<std::size_t>& positions) {
  Store::Keys picked;
  picked.reserve(positions.size());
  for (const std::size_t i : positions) picked.push_back(keys[i]);
  return picked;
}

std::vector<std::size_t> positions_without(const std::vector<bool>& flags) {
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < flags.size(); ++i) {
    if (!flags[i]) positions.push_back(i);
  }
  return positions;
}

/// Null if it failed. Those who need its keys then ask again, and get the error themselves.
const Store::Values* result_of(const std::shared_future<Store::Values>& values) {
  try {
    return &values.get();
  } catch (...) {
    return nullptr;
  }
}

}  // namespace

StoreClient::Claim::Claim(std::shared_ptr<Store> store, std::uint64_t owner)
    : store_(std::move(store)) {
  if (store_->in_use_.exchange(true)) {
    throw StoreError(
        "the store is in use by another table. Delete that, or give each a store of its own");
  }
  try {
    store_->open(owner);
  } catch (...) {
    store_->in_use_ = false;
    throw;
  }
}

StoreClient::Claim::~Claim() {
  store_->close();
  store_->in_use_ = false;
}

std::shared_ptr<StoreClient> StoreClient::open(std::shared_ptr<Store> store, std::uint64_t owner) {
  // A forked child lacks the threads, and must leave the store to its parent.
  return {new StoreClient(std::move(store), owner), [](StoreClient* client) {
            if (client->process_ == getpid()) delete client;
          }};
}

StoreClient::StoreClient(std::shared_ptr<Store> store, std::uint64_t owner)
    : process_(getpid()), claim_(std::move(store), owner), writes_(claim_.store()) {}

void StoreClient::check_not_forked() const {
  if (process_ != getpid()) throw StoreError("a forked process cannot use its parent's store");
}

void StoreClient::check_usable() const {
  check_not_forked();
  if (!is_stale_) return;
  throw StoreError(
      "an erasure broke off, as for lack of host memory, so the store may have keys that the table "
      "has erased. Clear the table, or load a checkpoint into it");
}

Store::Values StoreClient::read(const Store::Keys& keys) {
  check_usable();
  const std::scoped_lock lock(mutex_);
  Store::Values values(keys.size());
  std::vector<bool> answered(keys.size());
  for (Read& read : reads_) {
    bool failed = false;
    for_each_shared(keys, read.keys, [&](std::size_t i, std::size_t j) {
      if (answered[i] || read.outdated[j] || failed) return;
      const Store::Values* result = result_of(read.values);
      failed = result == nullptr;
      if (!failed) values[i] = (*result)[j];
      answered[i] = !failed;
    });
    if (failed) read.keys.clear();
  }

  const std::vector<std::size_t> rest = positions_without(answered);
  if (rest.empty()) return values;
  Store::Keys wanted = keys_at(keys, rest);
  Store::Values fresh = read_now(wanted);

  // Those that were found go into the table. A step will ask for the new ones again.
  Store::Keys absent;
  for (std::size_t r = 0; r < rest.size(); ++r) {
    if (fresh[r].empty()) absent.push_back(wanted[r]);
    values[rest[r]] = std::move(fresh[r]);
  }
  std::promise<Store::Values> nothing;
  nothing.set_value(Store::Values(absent.size()));
  keep(std::move(absent), nothing.get_future());
  return values;
}

void StoreClient::read_ahead(Store::Keys keys) {
  check_usable();
  const std::scoped_lock lock(mutex_);
  // The older half of the reads may be gone by the time that these keys are used.
  std::vector<bool> known(keys.size());
  for (std::size_t r = reads_.size() - std::min(reads_.size(), kReadsKept / 2); r < reads_.size();
       ++r) {
    for_each_shared(keys, reads_[r].keys, [&](std::size_t i, std::size_t j) {
      if (!reads_[r].outdated[j]) known[i] = true;
    });
  }
  keys = keys_at(keys, positions_without(known));
  if (keys.empty()) return;

  // It waits its turn, since the earlier keys are needed sooner.
  auto earlier = reads_.empty() ? std::shared_future<Store::Values>() : reads_.back().values;
  keep(keys, std::async(std::launch::async, [this, keys, earlier = std::move(earlier)]() mutable {
         if (earlier.valid()) std::exchange(earlier, {}).wait();
         return read_now(keys);
       }));
}

/// A key leaves the queue only once the store has it, so the queue comes first.
Store::Values StoreClient::read_now(const Store::Keys& keys) {
  Store::Values values(keys.size());
  const std::vector<std::size_t> rest = writes_.look_up(keys, values);
  if (rest.empty()) return values;
  keys_read_ += rest.size();
  Store::Values stored = claim_.store().get(keys_at(keys, rest));
  if (stored.size() != rest.size()) {
    throw StoreError("the store gave " + std::to_string(stored.size()) + " values for " +
                     std::to_string(rest.size()) + " keys");
  }
  for (std::size_t r = 0; r < rest.size(); ++r) values[rest[r]] = std::move(stored[r]);
  return values;
}

void StoreClient::keep(Store::Keys keys, std::shared_future<Store::Values> values) {
  if (keys.empty()) return;
  if (reads_.size() == kReadsKept) reads_.pop_front();
  std::vector<bool> outdated(keys.size());
  reads_.push_back({std::move(keys), std::move(outdated), std::move(values)});
}

void StoreClient::wait_for_room() {
  check_usable();
  writes_.wait_for_room();
}

Store::Cursor StoreClient::scan() {
  check_usable();
  writes_.drain();
  return claim_.store().scan();
}

void StoreClient::clear() {
  check_not_forked();
  const std::scoped_lock lock(mutex_);
  reads_.clear();
  writes_.discard();
  is_stale_ = false;
  claim_.store().clear();
}

void StoreClient::write(Store::Page page) {
  if (page.keys.empty()) return;
  const std::scoped_lock lock(mutex_);
  for (Read& read : reads_) {
    for_each_shared(page.keys, read.keys,
                    [&](std::size_t, std::size_t j) { read.outdated[j] = true; });
  }
  writes_.push(std::move(page));
}

}  // namespace emberkv::detail
