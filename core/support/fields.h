#pragma once

// Lets generic code reach every member of a plain struct, so that nothing copies them one by one.

#include <string>
#include <string_view>
#include <tuple>

/// Lists all of a struct's members, in their order. The list is a structured binding, so it stops compiling when a
/// member is added to the struct and not to the list.
#define HEDDLE_FIELDS(...)                                      \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  static auto fields_of(auto& self) {                           \
    auto& [__VA_ARGS__] = self;                                 \
    return std::tie(__VA_ARGS__);                               \
  }

namespace heddle {

template <typename T>
concept HasFields = requires { T::kFieldNames; };

/// Calls `visit(member)` for each member. A member that lists its own fields stands for those.
template <HasFields Struct, typename Visit>
void for_each_field(Struct& value, Visit&& visit) {
  [[maybe_unused]] const auto enter = [&]<typename Member>(Member& member) {
    if constexpr (HasFields<Member>) {
      for_each_field(member, visit);
    } else {
      visit(member);
    }
  };
  std::apply([&](auto&... members) { (enter(members), ...); }, Struct::fields_of(value));
}

/// Calls `visit(name, member)` for each member of a default value of the struct.
/// A member `left` of `band` is "band_left".
template <HasFields Struct, typename Visit>
void for_each_named_field(Visit&& visit, const std::string& prefix = "") {
  std::string_view names = Struct::kFieldNames;
  [[maybe_unused]] const auto enter = [&]<typename Member>(const Member& member) {
    names.remove_prefix(names.find_first_not_of(", "));
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(name.size());
    if constexpr (HasFields<Member>) {
      for_each_named_field<Member>(visit, prefix + std::string(name) + "_");
    } else {
      visit(prefix + std::string(name), member);
    }
  };
  const Struct value{};
  std::apply([&](const auto&... members) { (enter(members), ...); }, Struct::fields_of(value));
}

}  // namespace heddle
