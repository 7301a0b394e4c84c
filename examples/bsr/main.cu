// Builds block-sparse matrices from random triplets on one stream, transposes them on another,
// and checks both against the CPU. Usage: bsr [DEVICE]
#include <cstdio>
#include <random>

#include "bsr.cuh"

namespace {

struct Case {
  const char* name;
  int row_count, column_count, triplet_count;
};

constexpr Case cases[] = {
    {"no rows", 0, 0, 0},
    {"no triplets", 7, 5, 0},
    {"one triplet", 7, 5, 1},
    {"one position", 1, 1, 1000},
    {"mostly empty rows", 50000, 300, 2000},
    {"many duplicates", 400, 700, 200000},
};

// The values are small whole numbers, so their sums are exact in any order.
Triplets<HostArray> random_triplets(const Case& c) {
  std::mt19937 random(c.triplet_count);
  Triplets<HostArray> triplets;
  for (int t = 0; t < c.triplet_count; t++) {
    triplets.rows.push_back(random() % c.row_count);
    triplets.columns.push_back(random() % c.column_count);
    for (int v = 0; v < block_size; v++) triplets.values.push_back(float(random() % 201) - 100);
  }
  return triplets;
}

void expect_equal(const std::string& what, const Bsr<Array>& got, const Bsr<HostArray>& want) {
  if (got.offsets.download() != want.offsets) throw std::runtime_error(what + " has wrong row offsets");
  if (got.columns.download() != want.columns) throw std::runtime_error(what + " has wrong columns");
  if (got.values.download() != want.values) throw std::runtime_error(what + " has wrong values");
}

void run(Pool& pool, const Stream& building, const Stream& transposing, const Case& c) {
  Triplets<HostArray> triplets = random_triplets(c);
  Bsr<Array> matrix =
      gpu::from_triplets(pool, building, c.row_count, c.column_count, pool.upload(building, triplets.rows),
                         pool.upload(building, triplets.columns), pool.upload(building, triplets.values));
  Bsr<Array> transposed = gpu::transpose(pool, transposing, matrix);

  expect_equal("the matrix", matrix, cpu::from_triplets(c.row_count, c.column_count, triplets));
  expect_equal("the transpose", transposed,
               cpu::from_triplets(c.column_count, c.row_count, cpu::transpose(triplets)));
  std::printf("%d triplets make %d blocks; ", c.triplet_count, matrix.columns.count());
}

}  // namespace

int main(int argc, char** argv) try {
  Pool pool(argc > 1 ? argv[1] : "cuda");
  Stream building = pool.new_stream(), transposing = pool.new_stream();
  for (const Case& c : cases) {
    std::printf("%s: ", c.name);
    int64_t before = pool.live_bytes();
    run(pool, building, transposing, c);
    if (int64_t leaked = pool.live_bytes() - before) {
      throw std::runtime_error(std::to_string(leaked) + " bytes are still live");
    }
    std::printf("both matrices are right, and nothing is left live\n");
  }
  return 0;
} catch (const std::exception& error) {
  std::printf("failed: %s\n", error.what());
  return 1;
}
