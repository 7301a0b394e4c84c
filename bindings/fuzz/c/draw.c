#include "draw.h"

#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "../../testdata/check.h"

enum { KINDS = 32, KEPT = 4, ROOMS = 8, ROOM_BYTES = 1 << 16, LENT_BYTES = 1 << 26 };

#define PICK(type, ...) (type[]){__VA_ARGS__}[draw_below(COUNT(((type[]){__VA_ARGS__})))]

const char *scratch_directory;

static __thread struct {
  uint64_t random;
  char *rooms;
  int rooms_used;
  size_t length;
  bool lending, must_fail;
} thread;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The newest values of one kind, and one that was pushed out.
static struct shelf {
  const char *kind;
  uint64_t values[KEPT], stale;
  size_t count;
} shelves[KINDS], addresses;

static bool is(const char *name, const char *other) { return strcmp(name, other) == 0; }

void begin_thread(uint64_t seed) {
  thread.random = seed;
  thread.rooms = mmap(NULL, 2 * ROOMS * ROOM_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (int i = 0; i < ROOMS; i++) CHECK(mprotect(thread.rooms + 2 * i * ROOM_BYTES, ROOM_BYTES, PROT_READ | PROT_WRITE) == 0);
}

void end_thread(void) { munmap(thread.rooms, 2 * ROOMS * ROOM_BYTES); }

void begin_call(void) {
  thread.rooms_used = 0;
  thread.length = PICK(size_t, 0, 1, 1, 1, 2, 2, MAX_ELEMENTS, MAX_ELEMENTS);
  thread.lending = thread.must_fail = false;
}

bool must_fail(void) { return thread.must_fail; }

// Numbers

static uint64_t draw_bits(void) {
  thread.random = thread.random * 6364136223846793005u + 1;
  return thread.random >> 32 | thread.random << 32;
}

uint64_t draw_below(uint64_t bound) { return (uint32_t)draw_bits() % bound; }
bool draw_wild(void) { return draw_below(16) == 0; }
bool draw_bool(void) { return draw_below(2); }
int32_t draw_enum(int32_t last) { return draw_wild() ? PICK(int32_t, -1, last + 1, INT_MAX) : (int32_t)draw_below(last + 1); }
int64_t draw_timeout(void) { return PICK(int64_t, 0, 1, 1000000, -1, INT64_MIN, INT64_MAX); }

int64_t draw_number(const char *name) {
  if (draw_wild()) {
    // A size that could be true would, for lent memory, be a lie that no library can see through.
    if (!thread.lending && draw_below(3) == 0) return PICK(int64_t, (3 << 20) + 1, (1LL << 40) - 1, 1LL << 46);
    return PICK(int64_t, -1, -4, 0, 3, 255, 4097, INT64_MIN, INT64_MAX, INT64_MAX / 4 + 1);
  }
  if (is(name, "limit") || is(name, "staging_limit")) return PICK(int64_t, 0, 32 << 20, 64 << 20);
  if (is(name, "element_bytes")) return PICK(int64_t, 1, 4, 4, 4, 12);
  if (is(name, "align")) return PICK(int64_t, 0, 1, 16, 256);
  if (is(name, "x")) return PICK(int64_t, 1, 2, 16);
  if (is(name, "count")) return PICK(int64_t, 0, 1, 4, 16, 16, 16, 4096);
  if (is(name, "bytes")) return PICK(int64_t, 0, 64, 1024, 1 << 16, 1 << 16, 9 << 20);
  return PICK(int64_t, 0, 0, 1, 1, 2, 16);
}

// Only a name with a number closes a default pool.
static const char *draw_device(void) {
  if (draw_bool() || strchr(test_device(), ':')) return test_device();
  return is(test_device(), "host") ? "host:0" : "cuda:0";
}

const char *draw_string(const char *name) {
  if (is(name, "path")) {
    static __thread char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch_directory, PICK(const char *, "trace.csv", "", "missing/trace.csv"));
    return draw_wild() ? NULL : path;
  }
  if (draw_wild()) return PICK(const char *, NULL, "", "\xff\xfe", "%s%n", "host:-1", "cuda:99999999999999999999", "1e99 GiB");
  return is(name, "device") ? draw_device() : is(name, "name") ? "idle" : "8 MiB";
}

// A CUDA driver follows whatever handle it is given.
uintptr_t draw_cuda_handle(const char *name) {
  if (draw_wild() && is(test_device(), "host")) return draw_bits();
  return is(name, "context") ? 0 : draw_below(3);
}

// Handles and addresses

static struct shelf *shelf_of(const char *kind) {
  pthread_mutex_lock(&lock);
  struct shelf *shelf = shelves;
  while (shelf->kind && !is(shelf->kind, kind)) shelf++;
  shelf->kind = kind;
  pthread_mutex_unlock(&lock);
  return shelf;
}

// Returns the value that was pushed out.
static uint64_t put(struct shelf *shelf, uint64_t value) {
  pthread_mutex_lock(&lock);
  uint64_t *place = &shelf->values[shelf->count++ % KEPT], oldest = *place;
  if (oldest) shelf->stale = oldest;
  *place = value;
  pthread_mutex_unlock(&lock);
  return oldest;
}

static uint64_t take(struct shelf *shelf, bool stale) {
  size_t choice = draw_below(KEPT * 3);
  pthread_mutex_lock(&lock);
  uint64_t value = stale || !shelf->count ? shelf->stale : shelf->values[shelf->count < KEPT ? choice % shelf->count : choice % KEPT];
  pthread_mutex_unlock(&lock);
  return value;
}

void keep_handle(const char *kind, void *handle) {
  gpupool_discard((void *)(uintptr_t)put(shelf_of(kind), (uintptr_t)handle));
}

void keep_address(gpupool_ptr address) { put(&addresses, address); }

void discard_kept(void) {
  for (struct shelf *shelf = shelves; shelf->kind; shelf++) {
    for (int i = 0; i < KEPT; i++) keep_handle(shelf->kind, NULL);
    shelf->count = 0;
  }
}

static void *wild_handle(const char *kind, bool *invalid) {
  struct shelf *own = shelf_of(kind), *other = &shelves[draw_below(KINDS / 2)];
  int way = draw_below(5);
  void *foreign = (void *)(uintptr_t)take(other, false);
  *invalid = way == 1 || (way == 2 && foreign && other != own);  // closing NULL is no error
  switch (way) {
    case 0: return NULL;
    case 1: return PICK(void *, (void *)1, (void *)-1, &thread, (void *)draw_bits());
    case 2: return foreign;
    case 3: return (void *)(uintptr_t)take(own, true);
    default: return (void *)(uintptr_t)(take(own, false) ^ 1ULL << draw_below(64));
  }
}

static void *handle_of(const char *kind, bool *invalid) {
  return draw_wild() ? wild_handle(kind, invalid) : (void *)(uintptr_t)take(shelf_of(kind), false);
}

void *draw_receiver(const char *kind) { return handle_of(kind, &thread.must_fail); }

void *draw_handle(const char *kind) {
  return kind ? handle_of(kind, &(bool){false}) : wild_handle("gpupool_buffer", &(bool){false});
}

gpupool_ptr draw_address(void) {
  gpupool_ptr kept = take(&addresses, draw_wild());
  return draw_wild() ? PICK(gpupool_ptr, 0, 1, kept + 1, kept + 256, UINT64_MAX, draw_bits()) : kept;
}

gpupool_ptr draw_lent_memory(void) {
  static char lent[LENT_BYTES];
  thread.lending = true;
  return draw_wild() ? PICK(gpupool_ptr, 0, UINT64_MAX) : (uintptr_t)lent + draw_below(4);
}

static void destroy_nothing(void *data) { CHECK(data == NULL); }

gpupool_destroy draw_destroy(void) { return draw_bool() ? destroy_nothing : NULL; }

// Memory

void *draw_room(size_t bytes) {
  if (draw_wild()) return NULL;
  CHECK(thread.rooms_used < ROOMS);
  char *end = thread.rooms + (2 * thread.rooms_used++ + 1) * ROOM_BYTES;
  return memset(end - bytes, 0, bytes);
}

void *draw_sized(const void *contents, size_t bytes) {
  size_t claimed = bytes;
  if (draw_below(4) == 0) claimed = PICK(size_t, 0, 1, 8, bytes - 8, bytes - 1, bytes + 8, 4096, 1 << 30, SIZE_MAX - 7);
  size_t real = claimed >= 8 && claimed <= ROOM_BYTES && claimed % 8 == 0 ? claimed : 8;
  size_t *room = draw_room(real);
  if (!room) return NULL;
  if (draw_wild()) memset(room, 0xff, real);  // fields from a later version
  memcpy(room, contents, real < bytes ? real : bytes);
  *room = claimed;
  return room;
}

void *draw_bytes(void) {
  thread.length = PICK(size_t, 0, 1, 3, 4, 4, 4, 12, 64, 64, 16384);
  return draw_room(thread.length);
}

size_t draw_byte_count(void) { return draw_wild() ? PICK(size_t, SIZE_MAX, SIZE_MAX - 3, 1ULL << 62) : thread.length; }

// The arrays of one call mostly have one length.
size_t draw_length(void) {
  return draw_wild() ? PICK(size_t, 0, 1, MAX_ELEMENTS, SIZE_MAX, 1ULL << 32, 1ULL << 61) : thread.length;
}
