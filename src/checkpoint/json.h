// Turns the structs of schema.h into JSON values, and back.
#pragma once

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/schema.h"

namespace emberkv::detail::checkpoint {

struct JsonWriter {
  template <class T>
  JsonWriter& operator()(const char* name, T& member) {
    object[name] = value_of(member);
    return *this;
  }

  template <class T>
  JsonWriter& operator()(const char* name, std::optional<T>& member) {
    return member ? (*this)(name, *member) : *this;
  }

  void hex(const char* name, std::uint64_t member) { object[name] = to_hex(member); }

  template <class T>
  nlohmann::json value_of(T& x) const {
    if constexpr (std::is_floating_point_v<T>) {
      // JSON has no infinity, which is a good bound for a TruncatedNormal.
      if (std::isinf(x)) return x > 0 ? "inf" : "-inf";
      return x;
    } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string>) {
      return x;
    } else if constexpr (std::is_enum_v<T>) {
      return names_of(x).at(static_cast<std::size_t>(x));
    } else {
      JsonWriter inner{trains};
      members(inner, x);
      return std::move(inner.object);
    }
  }

  template <class T>
  nlohmann::json value_of(std::vector<T>& items) const {
    nlohmann::json array = nlohmann::json::array();
    for (T& item : items) array.push_back(value_of(item));
    return array;
  }

  template <class... Kinds>
  nlohmann::json value_of(std::variant<Kinds...>& x) const {
    nlohmann::json value = std::visit([this](auto& kind) { return value_of(kind); }, x);
    value["kind"] = names_of(x).at(x.index());
    return value;
  }

  bool trains = false;
  nlohmann::json object = nlohmann::json::object();
};

/// Stands at one value. It ignores members that it is not asked for.
struct JsonReader {
  template <class T>
  JsonReader& operator()(const char* name, T& member) {
    at(name).read(member);
    return *this;
  }

  template <class T>
  JsonReader& operator()(const char* name, std::optional<T>& member) {
    return value.contains(name) ? (*this)(name, member.emplace()) : *this;
  }

  void hex(const char* name, std::uint64_t& member) const {
    JsonReader inner = at(name);
    std::string digits;
    inner.read(digits);
    inner.require(is_hex(digits, 16), "is not 16 hexadecimal digits");
    member = std::stoull(digits, nullptr, 16);
  }

  template <class T>
  void read(T& x) {
    if constexpr (std::is_same_v<T, bool>) {
      require(value.is_boolean(), "is not true or false");
      x = value.get<bool>();
    } else if constexpr (std::is_integral_v<T>) {
      const bool negative = std::is_same_v<T, std::int64_t> && value.is_number_integer() &&
                            !value.is_number_unsigned();
      require(
          negative || (value.is_number_unsigned() &&
                       value.get<std::uint64_t>() <= std::uint64_t{std::numeric_limits<T>::max()}),
          "is not a whole number within its range");
      x = value.get<T>();
    } else if constexpr (std::is_floating_point_v<T>) {
      x = real_number<T>();
    } else if constexpr (std::is_same_v<T, std::string>) {
      require(value.is_string(), "is not a string");
      x = value.get<std::string>();
    } else if constexpr (std::is_enum_v<T>) {
      x = static_cast<T>(position_in(names_of(x)));
    } else {
      members(*this, x);
    }
  }

  template <class T>
  void read(std::vector<T>& items) {
    require(value.is_array(), "is not a list");
    for (const nlohmann::json& item : value) {
      JsonReader inner{item, file, where + "[" + std::to_string(items.size()) + "]", trains};
      inner.read(items.emplace_back());
    }
  }

  template <class... Kinds>
  void read(std::variant<Kinds...>& x) {
    const std::variant<Kinds...> kinds[] = {Kinds{}...};
    x = kinds[at("kind").position_in(names_of(x))];
    std::visit([this](auto& kind) { read(kind); }, x);
  }

  template <class Real>
  Real real_number() const {
    if (value == "inf") return std::numeric_limits<Real>::infinity();
    if (value == "-inf") return -std::numeric_limits<Real>::infinity();
    require(value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<Real>::max(),
            "is not a number within its range");
    return value.get<Real>();
  }

  template <class Names>
  std::size_t position_in(const Names& names) const {
    std::size_t position = 0;
    while (position < names.size() && value != names[position]) ++position;
    require(position < names.size(), "is not one of the names that it may have");
    return position;
  }

  JsonReader at(const char* name) const {
    require(value.is_object(), "is not an object");
    std::string inner = where.empty() ? name : where + "." + name;
    const auto found = value.find(name);
    if (found == value.end()) throw CheckpointError(file, inner + " is missing");
    return {*found, file, std::move(inner), trains};
  }

  void require(bool holds, const char* otherwise) const {
    if (!holds) throw CheckpointError(file, (where.empty() ? "it" : where) + " " + otherwise);
  }

  const nlohmann::json& value;
  const std::string& file;
  std::string where = {};
  bool trains = false;
};

}  // namespace emberkv::detail::checkpoint
