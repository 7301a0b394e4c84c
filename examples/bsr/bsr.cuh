// Builds and transposes block-sparse matrices on the GPU.
//
// Every address comes from a guard that is a temporary of the launch that uses it, so the pool
// learns of each read and write, and no function here records an event or frees anything.
#pragma once

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_run_length_encode.cuh>
#include <cub/device/device_scan.cuh>

#include "matrix.hpp"
#include "pool.hpp"

namespace gpu {

// A block's position, which sorts by row and then by column.
using Key = unsigned long long;

__device__ inline Key make_key(int row, int column) { return Key(row) << 32 | Key(column); }

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <class T>
__device__ int count_below(const T* sorted, int count, T bound) {
  int low = 0;
  for (int high = count; low < high;) {
    int middle = low + (high - low) / 2;
    if (sorted[middle] < bound) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

__global__ void make_keys(int count, const int* rows, const int* columns, Key* keys, int* origins) {
  int t = thread_index();
  if (t >= count) return;
  keys[t] = make_key(rows[t], columns[t]);
  origins[t] = t;
}

__global__ void find_rows(int count, const Key* keys, const int* key_count, int* offsets) {
  int row = thread_index();
  if (row < count) offsets[row] = count_below(keys, *key_count, make_key(row, 0));
}

__global__ void sum_runs(int count, const Key* keys, const int* run_ends, const int* origins,
                         const float* terms, int* columns, float* values) {
  int block = thread_index();
  if (block >= count) return;
  columns[block] = int(keys[block] & 0xffffffff);
  for (int v = 0; v < block_size; v++) {
    float sum = 0;
    for (int t = block ? run_ends[block - 1] : 0; t < run_ends[block]; t++) {
      sum += terms[size_t(origins[t]) * block_size + v];
    }
    values[size_t(block) * block_size + v] = sum;
  }
}

__global__ void flip_blocks(int count, int row_count, const int* offsets, const float* values,
                            int* rows, float* flipped) {
  int block = thread_index();
  if (block >= count) return;
  rows[block] = count_below(offsets + 1, row_count, block + 1);
  size_t first = size_t(block) * block_size;
  for (int v = 0; v < block_size; v++) {
    flipped[first + v] = values[first + v % block_side * block_side + v / block_side];
  }
}

// Runs a kernel on count threads, and passes it that count first.
template <class Kernel, class... Arguments>
void launch(const Stream& s, Kernel kernel, int count, const Arguments&... arguments) {
  constexpr int threads = 256;
  if (count == 0) return;
  kernel<<<(count + threads - 1) / threads, threads, 0, s.cuda()>>>(count, arguments...);
  check(cudaGetLastError());
}

// Calls a CUB algorithm twice: to learn how much scratch memory it wants, and with that much.
template <class Algorithm>
void with_scratch(const Stream& s, Scope& scope, Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  Array<char> scratch = scope.alloc<char>(bytes);  // closes early, so the next phase reuses it
  check(algorithm(scratch.write(s).get(), bytes));
}

// Sorts the triplets by position. It sets origins to their indices in that order, keys to the
// different positions, run_lengths to how often each occurs, and key_count to how many there are.
inline void group(const Stream& s, Scope& outer, const Array<int>& rows, const Array<int>& columns,
                  Array<int>& origins, Array<Key>& keys, Array<int>& run_lengths, Array<int>& key_count) {
  int count = rows.count();
  Scope scope = outer.nest();
  Array<Key> sorted = scope.alloc<Key>(count);
  {
    Scope sorting = scope.nest();
    Array<Key> unsorted = sorting.alloc<Key>(count);
    Array<int> indices = sorting.alloc<int>(count);
    launch(s, make_keys, count, rows.read(s), columns.read(s), unsorted.write(s), indices.write(s));
    with_scratch(s, sorting, [&](void* scratch, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, unsorted.read(s).get(), sorted.write(s).get(),
                                             indices.read(s).get(), origins.write(s).get(), count, 0, 64,
                                             s.cuda());
    });
  }
  with_scratch(s, scope, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRunLengthEncode::Encode(scratch, bytes, sorted.read(s).get(), keys.write(s).get(),
                                              run_lengths.write(s).get(), key_count.write(s).get(), count,
                                              s.cuda());
  });
}

// Sums the blocks at equal positions. The host waits only for the number of positions.
inline Bsr<Array> from_triplets(Pool& pool, const Stream& s, int row_count, int column_count,
                                const Array<int>& rows, const Array<int>& columns, const Array<float>& terms) {
  int count = rows.count();
  Scope scope = pool.scope(s);
  Array<int> origins = scope.alloc<int>(count);
  Array<Key> keys = scope.alloc<Key>(count);
  Array<int> run_ends = scope.alloc<int>(count);
  Array<int> key_count = pool.upload(s, std::vector<int>{0}, GPUPOOL_MEMORY_PINNED);
  if (count > 0) group(s, scope, rows, columns, origins, keys, run_ends, key_count);

  // This kernel reads the pinned count too, and may run while the host does.
  Array<int> offsets = pool.alloc<int>(s, row_count + 1);
  launch(s, find_rows, row_count + 1, keys.read(s), key_count.read(s), offsets.write(s));
  int block_count = *key_count.read_blocking().host();

  Bsr<Array> matrix{row_count, column_count, std::move(offsets), pool.alloc<int>(s, block_count),
                    pool.alloc<float>(s, size_t(block_count) * block_size)};
  with_scratch(s, scope, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, run_ends.write(s).get(), block_count, s.cuda());
  });
  launch(s, sum_runs, block_count, keys.read(s), run_ends.read(s), origins.read(s), terms.read(s),
         matrix.columns.write(s), matrix.values.write(s));
  return matrix;
}

inline Bsr<Array> transpose(Pool& pool, const Stream& s, const Bsr<Array>& matrix) {
  Scope scope = pool.scope(s);
  Array<int> rows = scope.alloc<int>(matrix.columns.count());
  Array<float> flipped = scope.alloc<float>(matrix.values.count());
  launch(s, flip_blocks, rows.count(), matrix.row_count, matrix.offsets.read(s), matrix.values.read(s),
         rows.write(s), flipped.write(s));
  return from_triplets(pool, s, matrix.column_count, matrix.row_count, matrix.columns, rows, flipped);
}

}  // namespace gpu
