#pragma once

#include <cstdint>
#include <initializer_list>

namespace heddle {

/// A set of an enum's values, which must be below 64.
template <typename Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> members) {
    for (const Enum member : members) bits_ |= bit(member);
  }

  [[nodiscard]] constexpr bool contains(Enum member) const { return (bits_ & bit(member)) != 0; }
  [[nodiscard]] constexpr bool empty() const { return bits_ == 0; }

  constexpr EnumSet operator|(EnumSet other) const { return EnumSet(bits_ | other.bits_); }
  /// Returns the members that `other` lacks.
  constexpr EnumSet operator-(EnumSet other) const { return EnumSet(bits_ & ~other.bits_); }

 private:
  constexpr explicit EnumSet(uint64_t bits) : bits_(bits) {}
  static constexpr uint64_t bit(Enum member) { return uint64_t{1} << static_cast<unsigned>(member); }

  uint64_t bits_ = 0;
};

}  // namespace heddle
