// The members of a manifest's JSON, listed once for both writing and reading.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "src/checkpoint/format/manifest.h"

namespace emberkv::detail::checkpoint {

// These go by the order of each enum or variant, which therefore may only grow at its end.

constexpr std::array<const char*, 6> names_of(const Policy&) {
  return {"lru", "lfu", "epoch_lru", "epoch_lfu", "custom", "no_eviction"};
}
constexpr std::array<const char*, 2> names_of(const Device&) { return {"gpu", "cpu"}; }
constexpr std::array<const char*, 2> names_of(const ShareBy&) { return {"hash", "remainder"}; }
constexpr std::array<const char*, 4> names_of(const Initializer&) {
  return {"uniform", "normal", "truncated_normal", "constant"};
}
constexpr std::array<const char*, 6> names_of(const Optimizer&) {
  return {"sgd", "adagrad", "rowwise_adagrad", "adam", "adamw", "ftrl"};
}

/// For a member that is left out while it is false, 0 or empty.
template <class Json, class T>
void unless_unset(Json& json, const char* name, T& member) {
  std::optional<T> set;
  if constexpr (std::is_arithmetic_v<T>) {
    if (member != T{}) set = member;
  } else {
    if (!member.empty()) set = member;
  }
  json(name, set);
  if (set) member = std::move(*set);
}

// Each of these calls json(name, member) for every member of one object.

template <class Json>
void members(Json& json, Uniform& x) {
  json("low", x.low)("high", x.high);
}

template <class Json>
void members(Json& json, Normal& x) {
  json("mean", x.mean)("deviation", x.deviation);
}

template <class Json>
void members(Json& json, TruncatedNormal& x) {
  json("mean", x.mean)("deviation", x.deviation)("low", x.low)("high", x.high);
}

template <class Json>
void members(Json& json, Constant& x) {
  json("value", x.value);
}

template <class Json>
void members(Json& json, Sgd& x) {
  json("lr", x.lr)("weight_decay", x.weight_decay);
}

template <class Json>
void members(Json& json, Adagrad& x) {
  json("lr", x.lr)("eps", x.eps)("weight_decay", x.weight_decay);
  json("initial_accumulator", x.initial_accumulator);
}

template <class Json>
void members(Json& json, Adam& x) {
  json("lr", x.lr)("beta1", x.beta1)("beta2", x.beta2)("eps", x.eps);
  json("weight_decay", x.weight_decay);
  unless_unset(json, "eps_after_correction", x.eps_after_correction);
}

template <class Json>
void members(Json& json, Ftrl& x) {
  json("lr", x.lr)("beta", x.beta)("l1", x.l1)("l2", x.l2);
  json("initial_accumulator", x.initial_accumulator);
}

template <class Json>
void members(Json& json, Options& x) {
  json("dim", x.dim)("policy", x.policy)("device", x.device)("lfu_half_life", x.lfu_half_life);
  json("check_distinct", x.check_distinct)("track_changes", x.track_changes);
  json("hbm_budget", x.hbm_budget);
  unless_unset(json, "hash_seed", x.hash_seed);
  unless_unset(json, "track_age", x.track_age);
}

template <class Json>
void members(Json& json, EmbeddingOptions& x) {
  json("seed", x.seed)("accumulate", x.accumulate)("check_offsets", x.check_offsets);
}

template <class Json>
void members(Json& json, Share& x) {
  json("index", x.index)("count", x.count)("by", x.by);
}

template <class Json>
void members(Json& json, ColumnFile& x) {
  json("file", x.name).hex("checksum", x.checksum);
}

template <class Json>
void members(Json& json, Chunk& x) {
  json("count", x.count);
  for (const Column column : kColumns) json(name_of(column), x.files[column]);
  // At once, because a chunk without files takes far more memory than text.
  const auto is_named = [](const auto& file) { return file.has_value(); };
  json.require(std::any_of(x.files.values.begin(), x.files.values.end(), is_named),
               "has none of the columns of its section");
  if (x.files[Column::kKeys]) json("first_hash", x.hashes.first)("last_hash", x.hashes.last);
}

template <class Json>
void members(Json& json, LateUses::Span& x) {
  json("first_score", x.first)("epoch", x.date);
}

/// They are members of the part.
template <class Json>
void members(Json& json, Dates& x) {
  json("epoch", x.epoch);
  unless_unset(json, "epoch_step", x.step);
  unless_unset(json, "first_time", x.first_time);
  unless_unset(json, "epoch_taken_back", x.taken_back);
  unless_unset(json, "first_tick", x.first_tick);
  std::vector<LateUses::Span> spans(x.late_uses.begin(), x.late_uses.end());
  unless_unset(json, "late_uses", spans);
  for (const LateUses::Span& span : spans) x.late_uses.add(span, x.epoch);
}

template <class Json>
void members(Json& json, Part& x) {
  TableCounters& v = x.counters;
  json("share", x.share)("only_its_share", x.only_its_share)("row_numbers", x.has_row_numbers);
  json("size", v.size)("capacity", v.capacity)("max_capacity", x.max_capacity);
  json("clock", v.clock);
  members(json, v.dates);
  json("uses_since_decay", v.uses_since_decay)("halvings", v.halvings);
  unless_unset(json, "store_owner", v.store_owner);
  if (json.trains) {
    json("steps", v.steps)("lr", v.lr)("admission_counters", x.admission_counters);
    json("counted_since_halving", v.counted_since_halving);
  }
  for (const Section section : kSections) {
    if (section == Section::kRefusals) {
      unless_unset(json, name_of(section), x.sections[section]);
    } else {
      json(name_of(section), x.sections[section]);
    }
  }
}

template <class Json>
void members(Json& json, SavedTable& x) {
  json("name", x.name)("dtype", x.dtype.name)("element_bytes", x.dtype.element.bytes);
  json("element_alignment", x.dtype.element.alignment)("options", x.settings.options);
  if (json.trains) {
    json("initializer", x.settings.initializer)("optimizer", x.settings.optimizer);
    json("admit_after", x.settings.admit_after)("state_dim", x.state_dim);
    json("padding_id", x.settings.padding_id)("seed", x.seed);
  }
  json("parts", x.parts);
}

template <class Json>
void members(Json& json, Manifest& x) {
  json("id", x.link.id)("parent", x.link.parent)("base", x.link.base)("sequence", x.link.sequence);
  json("metadata", x.metadata)("embeddings", x.embeddings);
  json.trains = x.embeddings.has_value();
  json("tables", x.tables);
}

}  // namespace emberkv::detail::checkpoint
