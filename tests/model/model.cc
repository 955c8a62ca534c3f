#include "tests/model/model.h"

#include <algorithm>

namespace emberkv::testing {
namespace {

constexpr Score kLowHalf = 0xffffffff;

bool one_of(Call call, const std::vector<Call>& calls) {
  return std::find(calls.begin(), calls.end(), call) != calls.end();
}

bool only_reads(Call call) { return call == Call::kFind || call == Call::kLocate; }
bool manages(Call call) { return one_of(call, {Call::kErase, Call::kPin, Call::kUnpin}); }

Score highest(const std::vector<Score>& scores) {
  return scores.empty() ? 0 : *std::max_element(scores.begin(), scores.end());
}

Score lowest(const std::vector<Score>& scores) {
  return scores.empty() ? ~Score{0} : *std::min_element(scores.begin(), scores.end());
}

/// The occurrence whose row and score count.
std::size_t deciding(Call call, const Input<Model::Value>& input,
                     const std::vector<std::size_t>& positions) {
  const auto assigning = std::find_if(positions.rbegin(), positions.rend(), [&](std::size_t i) {
    return call != Call::kAccumOrAssign || input.accumulate[i] == 0;
  });
  return assigning != positions.rend() ? *assigning : positions.back();
}

}  // namespace

Model::Model(const Options& options) : options_(options) {
  options_.max_capacity = std::max(options.capacity, options.max_capacity);
}

void Model::follow(Call call, const Input<Value>& input, const Reply<Value>& reply,
                   const Listing<Value>& after) {
  Occurrences batch;
  for (std::size_t i = 0; i < input.keys.size(); ++i) batch[input.keys[i]].push_back(i);

  std::map<Key, Entry> arriving = newcomers(call, input, batch);
  learn_refused_uses(arriving, after, halves_after(input.keys.size()));
  learn_refused_uses(arriving, reply.evicted, false);
  std::map<Key, Outcome> outcomes;
  for (const auto& [key, positions] : batch) {
    const bool resident = entries_.count(key) != 0;
    outcomes[key] = resident ? follow_resident(call, input, key, positions) : kAbsent;
    if (!manages(call)) (resident ? statistics_.hits : statistics_.misses) += positions.size();
  }

  const std::map<Key, Entry> outside = admit(arriving, batch, after);
  for (const auto& [key, entry] : arriving) {
    outcomes[key] = outside.count(key) != 0 ? kRefused : kInserted;
    if (outcomes[key] == kRefused) refused_uses_[key] += batch[key].size();
    if (outcomes[key] == kInserted && !outside.empty()) refused_uses_.erase(key);
  }
  if (call == Call::kInsertAndEvict) {
    expect_same(reply.evicted, outside);
    EXPECT_TRUE(std::is_partitioned(reply.evicted.keys.begin(), reply.evicted.keys.end(),
                                    [&](Key key) { return arriving.count(key) == 0; }))
        << "the evicted keys must come before the refused";
  }
  if (!only_reads(call) && !manages(call) && !input.keys.empty()) tick(input.keys.size());
  expect_reply(call, input, reply, outcomes);
}

Model::Row Model::row_at(const std::vector<Value>& rows, std::size_t position) const {
  const Value* first = rows.data() + position * options_.dim;
  return {first, first + options_.dim};
}

Score Model::score_after(Score old, const Input<Value>& input, std::size_t position,
                         std::size_t uses) const {
  if (options_.policy == Policy::kCustom)
    return input.scores.empty() ? old : input.scores[position];
  if (options_.policy == Policy::kLfu) return old + uses;
  if (options_.policy == Policy::kEpochLru) return (epoch_ << 32) + clock_;
  if (options_.policy == Policy::kEpochLfu) return (epoch_ << 32) + (old & kLowHalf) + uses;
  return clock_;
}

Outcome Model::follow_resident(Call call, const Input<Value>& input, Key key,
                               const std::vector<std::size_t>& positions) {
  Entry& entry = entries_.at(key);
  if (call == Call::kErase) {
    if (entry.pins > 0) return kRefused;
    entries_.erase(key);
    return kFound;
  }
  if (call == Call::kPin) entry.pins += positions.size();
  if (call == Call::kUnpin) entry.pins -= std::min(entry.pins, positions.size());
  if (only_reads(call) || manages(call)) return kFound;

  entry.score = score_after(entry.score, input, deciding(call, input, positions), positions.size());
  entry.epoch = epoch_;
  if (one_of(call, {Call::kInsertOrAssign, Call::kInsertAndEvict, Call::kAssign})) {
    entry.row = row_at(input.rows, positions.back());
  }
  for (const std::size_t i : positions) {
    if (call != Call::kScatterAdd && (call != Call::kAccumOrAssign || input.accumulate[i] == 0)) {
      continue;
    }
    for (std::size_t c = 0; c < options_.dim; ++c) {
      entry.row[c] =
          static_cast<Value>(std::int64_t{entry.row[c]} + input.rows[i * options_.dim + c]);
    }
  }
  return kFound;
}

std::map<Key, Model::Entry> Model::newcomers(Call call, const Input<Value>& input,
                                             const Occurrences& batch) const {
  std::map<Key, Entry> arriving;
  if (!one_of(call, kInsertingCalls)) return arriving;
  for (const auto& [key, positions] : batch) {
    const std::size_t i = deciding(call, input, positions);
    if (entries_.count(key) != 0) continue;
    if (call == Call::kAccumOrAssign && input.accumulate[i] != 0) continue;
    arriving[key] = {call == Call::kLocateOrInsert ? Row(options_.dim) : row_at(input.rows, i),
                     score_after(0, input, i, positions.size()), 0, epoch_};
  }
  return arriving;
}

void Model::learn_refused_uses(std::map<Key, Entry>& newcomers, const Listing<Value>& listing,
                               bool halved) const {
  if (options_.policy != Policy::kLfu && options_.policy != Policy::kEpochLfu) return;
  for (std::size_t i = 0; i < listing.keys.size(); ++i) {
    const auto newcomer = newcomers.find(listing.keys[i]);
    const auto refused = refused_uses_.find(listing.keys[i]);
    if (newcomer == newcomers.end() || refused == refused_uses_.end()) continue;
    Score& score = newcomer->second.score;
    score = std::clamp(halved ? 2 * listing.scores[i] + 1 : listing.scores[i], score,
                       score + refused->second);
  }
}

/// Returns the keys that ended up outside: the evicted and the refused.
std::map<Key, Model::Entry> Model::admit(const std::map<Key, Entry>& newcomers,
                                         const Occurrences& batch, const Listing<Value>& after) {
  const std::size_t wanted = entries_.size() + newcomers.size();
  if (wanted > options_.capacity) {
    reserve(std::min(options_.max_capacity, std::max(wanted, 2 * options_.capacity)));
  }
  Keys kept = after.keys;
  std::sort(kept.begin(), kept.end());
  const auto stayed = [&](Key key) { return std::binary_search(kept.begin(), kept.end(), key); };

  std::map<Key, Entry> outside;
  std::vector<Score> spared;
  std::vector<Score> victims;
  std::vector<Score> admitted;
  std::vector<Score> refused;
  for (const auto& [key, entry] : entries_) {
    const bool evictable =
        entry.pins == 0 && batch.count(key) == 0 && options_.policy != Policy::kNoEviction;
    if (!stayed(key)) {
      EXPECT_TRUE(evictable) << "key " << key << " may not be evicted";
      outside[key] = entry;
    }
    if (evictable) (stayed(key) ? spared : victims).push_back(entry.score);
  }
  for (const auto& [key, entry] : outside) entries_.erase(key);
  for (const auto& [key, entry] : newcomers) {
    (stayed(key) ? entries_ : outside)[key] = entry;
    (stayed(key) ? admitted : refused).push_back(entry.score);
  }

  EXPECT_EQ(entries_.size(), std::min(wanted, options_.capacity)) << "capacity is a promise";
  expect_fair(spared, victims, admitted, refused);
  statistics_.inserts += admitted.size();
  statistics_.evictions += victims.size();
  statistics_.refusals += refused.size();
  return outside;
}

void Model::expect_fair(const std::vector<Score>& spared, const std::vector<Score>& victims,
                        const std::vector<Score>& admitted, const std::vector<Score>& refused) {
  if (victims.empty() && refused.empty()) return;
  EXPECT_LE(highest(victims), lowest(admitted)) << "a key displaced a hotter one";
  EXPECT_LE(highest(refused), lowest(admitted)) << "the highest scores must get in";
  if (!refused.empty() && !spared.empty()) {
    EXPECT_LT(highest(refused), highest(spared)) << "a key hotter than all others was refused";
  }
  const bool lru = options_.policy == Policy::kLru || options_.policy == Policy::kEpochLru;
  if (lru || options_.capacity <= 4096 ||
      victims.size() + refused.size() > (options_.capacity + 31) / 32) {
    EXPECT_LE(std::max(highest(victims), highest(refused)), lowest(spared))
        << "this eviction must be exact";
  }

  std::vector<Score> sorted = spared;
  std::sort(sorted.begin(), sorted.end());
  if (sorted.empty() || victims.size() > options_.capacity / 32) return;
  for (const Score victim : victims) {
    const auto colder = std::lower_bound(sorted.begin(), sorted.end(), victim) - sorted.begin();
    warmth_sum_ += static_cast<double>(colder) / static_cast<double>(sorted.size());
    ++victims_seen_;
  }
}

double Model::victim_warmth() const {
  return victims_seen_ == 0 ? 0 : warmth_sum_ / static_cast<double>(victims_seen_);
}

bool Model::halves_after(std::size_t uses) const {
  return options_.policy == Policy::kLfu && options_.lfu_half_life > 0 &&
         uses_since_decay_ + uses >= options_.lfu_half_life * options_.capacity;
}

void Model::tick(std::size_t uses) {
  ++clock_;
  const bool halves = halves_after(uses);
  uses_since_decay_ += uses;
  if (!halves) return;
  uses_since_decay_ = 0;
  for (auto& [key, entry] : entries_) entry.score /= 2;
  for (auto& [key, uses] : refused_uses_) uses /= 2;
}

void Model::expect_reply(Call call, const Input<Value>& input, const Reply<Value>& reply,
                         const std::map<Key, Outcome>& outcomes) {
  const bool finds = call == Call::kFind || call == Call::kFindAndUpdate;
  for (std::size_t i = 0; i < input.keys.size(); ++i) {
    const Key key = input.keys[i];
    ASSERT_EQ(reply.outcomes[i], outcomes.at(key)) << "key " << key;
    if (call == Call::kErase) continue;

    Row row = finds ? Row(options_.dim, poison<Value>()) : row_at(input.rows, i);
    if (const auto found = entries_.find(key); found != entries_.end()) {
      Entry& entry = found->second;
      if (entry.row_number == kNoRow) entry.row_number = reply.row_numbers[i];
      ASSERT_EQ(reply.row_numbers[i], entry.row_number) << "key " << key << " moved";
      ASSERT_EQ(reply.scores[i], entry.score) << "key " << key;
      if (finds || call == Call::kFindOrInsert) row = entry.row;
    }
    ASSERT_EQ(row_at(reply.rows, i), row) << "key " << key;
  }
}

void Model::follow_evict(std::size_t n, const Listing<Value>& evicted) {
  std::map<Key, Entry> gone;
  for (const Key key : evicted.keys) gone.insert(entries_.extract(key));
  expect_same(evicted, gone);
  for (const auto& [key, entry] : gone) EXPECT_EQ(entry.pins, 0U);

  std::vector<Score> spared;
  for (const auto& [key, entry] : entries_) {
    if (entry.pins == 0) spared.push_back(entry.score);
  }
  EXPECT_EQ(gone.size(), std::min(n, gone.size() + spared.size()));
  EXPECT_LE(highest(evicted.scores), lowest(spared));
  statistics_.evictions += gone.size();
}

std::size_t Model::erase_where(const std::function<bool(Key, const Entry&)>& test) {
  const std::size_t before = entries_.size();
  for (auto it = entries_.begin(); it != entries_.end();) {
    it = it->second.pins == 0 && test(it->first, it->second) ? entries_.erase(it) : std::next(it);
  }
  return before - entries_.size();
}

std::size_t Model::expire(std::uint64_t age) {
  const bool epochs = options_.policy == Policy::kEpochLru || options_.policy == Policy::kEpochLfu;
  return erase_where([&](Key, const Entry& entry) {
    if (options_.track_age) return entry.epoch + age < epoch_;
    return epochs ? (entry.score >> 32) + age < epoch_ : entry.score + age < clock_ - 1;
  });
}

std::vector<std::uint8_t> Model::contains(const Keys& keys) {
  std::vector<std::uint8_t> found;
  for (const Key key : keys) {
    found.push_back(entries_.count(key));
    ++(found.back() != 0 ? statistics_.hits : statistics_.misses);
  }
  return found;
}

void Model::clear() {
  entries_.clear();
  refused_uses_.clear();
}

void Model::reserve(std::size_t capacity) {
  options_.capacity = std::max(options_.capacity, capacity);
}

bool Model::matches(const Filter& filter, Key key, const Entry& entry) {
  if (entry.score < filter.min_score || entry.score > filter.max_score) return false;
  if (key < filter.min_key || key > filter.max_key) return false;
  return (key & filter.key_mask) == filter.key_pattern;
}

void Model::expect_same(const Listing<Value>& listing, const std::map<Key, Entry>& expected) const {
  Keys keys = listing.keys;
  std::sort(keys.begin(), keys.end());
  ASSERT_EQ(std::adjacent_find(keys.begin(), keys.end()), keys.end()) << "a key is listed twice";
  ASSERT_EQ(keys.size(), expected.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const auto found = expected.find(listing.keys[i]);
    ASSERT_NE(found, expected.end()) << "key " << listing.keys[i];
    ASSERT_EQ(listing.scores[i], found->second.score) << "key " << listing.keys[i];
    ASSERT_EQ(row_at(listing.rows, i), found->second.row) << "key " << listing.keys[i];
  }
}

void Model::expect_listing(const Listing<Value>& listing, const Filter& filter) const {
  std::map<Key, Entry> matching;
  for (const auto& [key, entry] : entries_) {
    if (matches(filter, key, entry)) matching.emplace_hint(matching.end(), key, entry);
  }
  expect_same(listing, matching);
}

void Model::expect_statistics(const Statistics& statistics) const {
  EXPECT_EQ(statistics.size, entries_.size());
  EXPECT_EQ(statistics.capacity, options_.capacity);
  EXPECT_EQ(statistics.hits, statistics_.hits);
  EXPECT_EQ(statistics.misses, statistics_.misses);
  EXPECT_EQ(statistics.inserts, statistics_.inserts);
  EXPECT_EQ(statistics.evictions, statistics_.evictions);
  EXPECT_EQ(statistics.refusals, statistics_.refusals);
}

}  // namespace emberkv::testing
