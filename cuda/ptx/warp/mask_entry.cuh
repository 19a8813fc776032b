#pragma once

// What an entry of a mask means. A bool is read as a uint8_t.

#include <heddle/cuda/runtime/heads_view.h>
#include <heddle/cuda/ptx/warp/math.cuh>

#include <cfloat>

namespace heddle::cuda {

/// A float hides its score when it is -inf or its type's lowest value.
HEDDLE_DEVICE bool hides(uint8_t keep) { return keep == 0; }
HEDDLE_DEVICE bool hides(__half entry) { return static_cast<float>(entry) <= -0x1.FFCp15F; }
HEDDLE_DEVICE bool hides(__nv_bfloat16 entry) { return static_cast<float>(entry) <= -0x1.FEp127F; }
HEDDLE_DEVICE bool hides(float entry) { return entry <= -FLT_MAX; }
HEDDLE_DEVICE bool hides(double entry) { return entry <= -DBL_MAX; }

HEDDLE_DEVICE uint8_t lower(uint8_t a, uint8_t b) { return min(a, b); }
HEDDLE_DEVICE __half lower(__half a, __half b) { return __hmin(a, b); }
HEDDLE_DEVICE __nv_bfloat16 lower(__nv_bfloat16 a, __nv_bfloat16 b) { return __hmin(a, b); }
HEDDLE_DEVICE float lower(float a, float b) { return fminf(a, b); }

template <typename Entry>
HEDDLE_DEVICE float addend(Entry entry) {
  return std::is_same_v<Entry, uint8_t> ? 0 : static_cast<float>(entry);
}

/// Returns whether one load can read 8 entries of a row.
template <typename Entry>
HEDDLE_DEVICE bool has_aligned_entries(const HeadsView& mask, const Entry* row, int column) {
  return mask.column_stride == 1 && column >= 0 && column + 8 <= mask.columns &&
         reinterpret_cast<uintptr_t>(row + column) % sizeof(Vector<Entry, 8>) == 0;
}

/// Reads 8 entries of a row. Positions outside it repeat the nearest one, which also spreads an axis of size 1.
template <typename Entry>
HEDDLE_DEVICE Vector<Entry, 8> read_mask_entries(const HeadsView& mask, const Entry* row, int column) {
  if (has_aligned_entries(mask, row, column)) return load_vector<Entry, 8>(row + column);
  // The loop stays rolled, and shifts as it goes. Unrolled, its addresses would take the registers that the usual
  // case needs.
  Vector<Entry, 8> entries{};
#pragma unroll 1
  for (int position = column; position < column + 8; ++position) {
    for (int i = 0; i < 7; ++i) entries.values[i] = entries.values[i + 1];
    entries.values[7] = row[clamped(position, 0, mask.columns - 1) * mask.column_stride];
  }
  return entries;
}

}  // namespace heddle::cuda
