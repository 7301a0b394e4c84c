// Block-sparse matrices on the host, and the plain CPU version of what bsr.cuh does on the GPU.
#pragma once

#include <map>
#include <utility>
#include <vector>

constexpr int block_side = 3;
constexpr int block_size = block_side * block_side;

// Unsorted blocks, each of block_size values in row-major order. Positions may repeat.
template <template <class> class Array>
struct Triplets {
  Array<int> rows, columns;
  Array<float> values;
};

// Row r has the blocks from offsets[r] to offsets[r + 1], sorted by column. Sizes count blocks.
template <template <class> class Array>
struct Bsr {
  int row_count, column_count;
  Array<int> offsets, columns;
  Array<float> values;
};

template <class T>
using HostArray = std::vector<T>;

namespace cpu {

inline Bsr<HostArray> from_triplets(int row_count, int column_count, const Triplets<HostArray>& triplets) {
  std::map<std::pair<int, int>, std::vector<float>> sums;
  for (size_t t = 0; t < triplets.rows.size(); t++) {
    std::vector<float>& sum = sums[{triplets.rows[t], triplets.columns[t]}];
    sum.resize(block_size);
    for (int v = 0; v < block_size; v++) sum[v] += triplets.values[t * block_size + v];
  }
  Bsr<HostArray> matrix{row_count, column_count, HostArray<int>(row_count + 1), {}, {}};
  for (const auto& [position, sum] : sums) {
    matrix.offsets[position.first + 1]++;
    matrix.columns.push_back(position.second);
    matrix.values.insert(matrix.values.end(), sum.begin(), sum.end());
  }
  for (int r = 0; r < row_count; r++) matrix.offsets[r + 1] += matrix.offsets[r];
  return matrix;
}

inline Triplets<HostArray> transpose(Triplets<HostArray> triplets) {
  std::swap(triplets.rows, triplets.columns);
  for (size_t t = 0; t < triplets.rows.size(); t++) {
    float* block = &triplets.values[t * block_size];
    for (int i = 0; i < block_side; i++) {
      for (int j = 0; j < i; j++) std::swap(block[i * block_side + j], block[j * block_side + i]);
    }
  }
  return triplets;
}

}  // namespace cpu
