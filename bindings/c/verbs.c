// The verbs of the shared scenarios.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runner.h"

enum { ELEMENT = sizeof(uint32_t) };

// Makes a call whose last parameter receives a handle or a number, and gives that as a result.
#define OPEN(kind, type, call, ...) do { type out; check(call(__VA_ARGS__, &out)); give_handle(kind, out); } while (0)
#define GET(type, call, ...) do { type out; check(call(__VA_ARGS__, &out)); give(out); } while (0)
#define SIZED(type, ...) (type){.struct_size = sizeof(type), __VA_ARGS__}

static bool first_is(value_kind kind) { return argument(0).kind == kind; }

static gpupool_memory memory(int i) { return word_is(i, "pinned") ? GPUPOOL_MEMORY_PINNED : GPUPOOL_MEMORY_DEVICE; }

#define BUFFER_OPTIONS(i) &SIZED(gpupool_buffer_options, .memory = memory(i))

// Stores the arguments from one on as elements, and returns their size.
static size_t store(uint32_t *elements, int from) {
  for (int i = from; i < argument_count; i++) elements[i - from] = number(i);
  return (argument_count - from) * ELEMENT;
}

static size_t store_ranges(gpupool_range *ranges, int from) {
  size_t count = 0;
  for (int i = from; i < argument_count; i += 2) ranges[count++] = (gpupool_range){number(i), number(i + 1)};
  return count;
}

static void give_elements(const uint32_t *elements, int64_t count) {
  for (int64_t i = 0; i < count; i++) give(elements[i]);
}

gpupool_status end(value handle) {
  void *h = (void *)(intptr_t)handle.bits;
  switch (handle.kind) {
    case POOL: return gpupool_pool_close(h);
    case STREAM: return gpupool_stream_close(h);
    case FENCE: return gpupool_fence_close(h);
    case BUFFER: return gpupool_buffer_close(h);
    case GUARD: return gpupool_guard_release(h);
    case PARTITIONED: return gpupool_partitioned_close(h);
    case TRANSACTION: return gpupool_transaction_end(h);
    case SCOPE: return gpupool_scope_end(h);
    case ARENA: return gpupool_arena_close(h);
    case MODULE: return gpupool_module_close(h);
    case KERNEL: return gpupool_kernel_close(h);
    case SUBSCRIPTION: return gpupool_subscription_close(h);
    case EXPORT: return gpupool_export_close(h);
    case FRAMEWORK: return gpupool_framework_close(h);
    case NUMBER: break;
  }
  return GPUPOOL_OK;
}

// Pools

static void do_open(void) {
  gpupool_pool_options options =
      SIZED(gpupool_pool_options, .limit = number(1), .staging_limit = number(2), .pinned_limit = number(3));
  OPEN(POOL, gpupool_pool, gpupool_open, word_is(0, "-") ? device : word(0), &options);
}

static void do_default(void) { OPEN(POOL, gpupool_pool, gpupool_default_pool, device); }
static void do_close(void) { check(end(argument(0))); }
static void do_discard(void) { gpupool_discard(handle(0)); }
static void do_limit(void) { check(gpupool_pool_set_limit(handle(0), number(1))); }
static void do_trim(void) { check(gpupool_pool_trim(handle(0))); }
static void do_reset(void) { check(gpupool_pool_reset_peaks(handle(0))); }

static void do_retire(void) {
  if (!word_is(0, "-")) {
    check(gpupool_close_default_pool(word(0)));
    return;
  }
  gpupool_pool shared;
  gpupool_device_info info = {.struct_size = sizeof info};
  check(gpupool_default_pool(device, &shared));
  check(gpupool_pool_get_info(shared, &info));
  check(gpupool_close_default_pool(info.device));
}

static void do_info(void) {
  if (first_is(POOL)) {
    gpupool_device_info info = {.struct_size = sizeof info};
    check(gpupool_pool_get_info(handle(0), &info));
    give(info.limit), give(info.page_bytes);
  } else if (first_is(BUFFER)) {
    gpupool_buffer_info info = {.struct_size = sizeof info};
    check(gpupool_buffer_get_info(handle(0), &info));
    give(info.count), give(info.offset), give(info.memory == GPUPOOL_MEMORY_PINNED), give(info.id);
  } else if (first_is(ARENA)) {
    gpupool_arena_info info = {.struct_size = sizeof info};
    check(gpupool_arena_get_info(handle(0), &info));
    give(info.capacity_bytes), give(info.used_bytes), give(info.largest_free_bytes), give(info.buffers);
  } else if (first_is(GUARD)) {
    GET(gpupool_ptr, gpupool_guard_ptr, handle(0));
    GET(int64_t, gpupool_guard_bytes, handle(0));
  } else if (first_is(PARTITIONED)) {
    GET(int64_t, gpupool_partitioned_count, handle(0));
  } else if (first_is(FENCE)) {
    GET(bool, gpupool_fence_done, handle(0));
  } else {
    GET(uintptr_t, gpupool_stream_handle, handle(0));
  }
}

static void do_stats(void) {
  if (first_is(STREAM)) {
    gpupool_stream_stats stats = {.struct_size = sizeof stats};
    check(gpupool_stream_get_stats(handle(0), &stats));
    give(stats.live_bytes), give(stats.peak_live_bytes);
    return;
  }
  gpupool_stats stats = {.struct_size = sizeof stats};
  check(gpupool_pool_get_stats(handle(0), &stats));
  give(stats.live_bytes), give(stats.peak_live_bytes), give(stats.reserved_bytes), give(stats.pinned_live_bytes);
}

static void do_pressure(void) {
  OPEN(SUBSCRIPTION, gpupool_subscription, gpupool_pool_on_pressure, handle(0), close_and_count, handle(1), NULL);
}

// Streams and fences

static void do_stream(void) {
  if (argument_count == 1) OPEN(STREAM, gpupool_stream, gpupool_pool_new_stream, handle(0));
  else OPEN(STREAM, gpupool_stream, gpupool_pool_wrap_stream, handle(0), number(1), number(2));
}

static void do_sync(void) {
  check(first_is(STREAM) ? gpupool_stream_synchronize(handle(0)) : gpupool_buffer_synchronize(handle(0)));
}

static void do_wait(void) {
  check(first_is(STREAM) ? gpupool_stream_wait(handle(0), handle(1)) : gpupool_fence_wait(handle(0), number(1) * 1000000));
}

static void do_fence(void) { OPEN(FENCE, gpupool_fence, gpupool_stream_fence, handle(0)); }
static void do_notify(void) { check(gpupool_fence_notify(handle(0), count_notice, NULL, NULL)); }

static void do_callbacks(void) {
  int count = await_callbacks(number(0));
  if (count != number(0)) fail("there were %d", count);
}

// Blocks

static void do_raw(void) {
  if (first_is(FRAMEWORK)) {
    if (argument_count == 2) GET(gpupool_ptr, gpupool_framework_alloc_streamless, handle(0), number(1));
    else GET(gpupool_ptr, gpupool_framework_alloc, handle(0), number(1), number(2), number(3));
    return;
  }
  int64_t sizes[MAX_WORDS];
  gpupool_ptr ptrs[MAX_WORDS];
  int count = argument_count - 2;
  for (int i = 0; i < count; i++) sizes[i] = number(i + 2);
  check(count == 1 ? gpupool_pool_alloc_raw(handle(0), number(2), handle(1), ptrs)
                   : gpupool_pool_alloc_raw_batch(handle(0), sizes, count, handle(1), ptrs, count));
  for (int i = 0; i < count; i++) give(ptrs[i]);
}

static void do_aligned(void) { GET(gpupool_ptr, gpupool_pool_alloc_raw_aligned, handle(0), number(2), number(3), handle(1)); }

static void do_use(void) {
  check(first_is(FRAMEWORK) ? gpupool_framework_record_use(handle(0), number(1), handle(2), number(3), number(4))
                            : gpupool_pool_record_use(handle(0), number(2), handle(1)));
}

static void do_free(void) {
  gpupool_ptr ptrs[MAX_WORDS];
  int count = argument_count - 2;
  for (int i = 0; i < count; i++) ptrs[i] = number(i + 2);
  if (first_is(ARENA)) check(gpupool_arena_free(handle(0), number(1)));
  else if (first_is(FRAMEWORK)) check(gpupool_framework_free(handle(0), number(1)));
  else if (count == 1) check(gpupool_pool_free_raw(handle(0), number(2), handle(1)));
  else check(gpupool_pool_free_raw_batch(handle(0), ptrs, count, handle(1)));
}

// Frameworks

static void do_framework(void) {
  OPEN(FRAMEWORK, gpupool_framework, gpupool_pool_new_framework, handle(0), word_is(1, "-") ? "" : word(1));
}

static void do_pin(void) { GET(gpupool_ptr, gpupool_framework_alloc_pinned, handle(0), number(1)); }
static void do_unpin(void) { check(gpupool_framework_trim_pinned(handle(0))); }
static void do_later(void) { check(gpupool_framework_free_later(handle(0), number(1))); }
static void do_cap(void) { check(gpupool_framework_set_limit(handle(0), number(1))); }
static void do_capture(void) { check(gpupool_framework_begin_capture(handle(0))); }
static void do_captured(void) { check(gpupool_framework_end_capture(handle(0))); }

// Buffers

static void do_alloc(void) {
  if (first_is(POOL)) {
    OPEN(BUFFER, gpupool_buffer, gpupool_pool_alloc, handle(0), number(1), ELEMENT, handle(2), BUFFER_OPTIONS(3));
  } else if (first_is(SCOPE)) {
    OPEN(BUFFER, gpupool_buffer, gpupool_scope_alloc, handle(0), number(1), ELEMENT, BUFFER_OPTIONS(2));
  } else {
    gpupool_access access = word_is(2, "read")    ? GPUPOOL_ACCESS_READ
                            : word_is(2, "write") ? GPUPOOL_ACCESS_WRITE
                                                  : GPUPOOL_ACCESS_READ_WRITE;
    OPEN(BUFFER, gpupool_buffer, gpupool_arena_alloc, handle(0), number(1), ELEMENT, access);
  }
}

static void do_wrap(void) {
  OPEN(BUFFER, gpupool_buffer, gpupool_pool_wrap, handle(0), number(1), number(2), ELEMENT, handle(3), NULL,
       count_notice, NULL, NULL);
}

static void do_upload(void) {
  uint32_t elements[MAX_WORDS];
  check(gpupool_buffer_upload(handle(0), elements, store(elements, 3), handle(1), number(2)));
}

static void do_download(void) {
  uint32_t elements[MAX_WORDS];
  if (number(2) > MAX_WORDS) fail("there are too many results");
  check(gpupool_buffer_download(handle(0), elements, number(2) * ELEMENT, number(1)));
  give_elements(elements, number(2));
}

static void do_fill(void) {
  uint32_t element = number(2);
  check(argument_count == 3 ? gpupool_buffer_fill(handle(0), &element, ELEMENT, handle(1))
                            : gpupool_buffer_fill_range(handle(0), &element, ELEMENT, handle(1), number(3), number(4)));
}

static void do_copy(void) {
  check(argument_count == 3 ? gpupool_buffer_copy_from(handle(0), handle(2), handle(1))
                            : gpupool_buffer_copy_range(handle(0), handle(2), handle(1), number(3), number(4), number(5)));
}

static void do_split(void) {
  gpupool_range ranges[MAX_WORDS];
  if (first_is(POOL)) {
    OPEN(PARTITIONED, gpupool_partitioned, gpupool_pool_alloc_partitioned, handle(0), number(1), ELEMENT, ranges,
         store_ranges(ranges, 4), handle(2), BUFFER_OPTIONS(3));
    return;
  }
  gpupool_buffer parts[MAX_WORDS];
  size_t count = store_ranges(ranges, 1);
  check(gpupool_buffer_partition(handle(0), ranges, count, parts, count));
  for (size_t i = 0; i < count; i++) give_handle(BUFFER, parts[i]);
}

static void do_get(void) {
  if (first_is(ARENA)) OPEN(BUFFER, gpupool_buffer, gpupool_arena_get, handle(0), number(1));
  else OPEN(BUFFER, gpupool_buffer, gpupool_partitioned_part, handle(0), number(1));
}

static void do_shares(void) { GET(bool, gpupool_buffer_shares_allocation, handle(0), handle(1)); }

// Guards

#define TAKE_GUARD(call)                                                   \
  do {                                                                     \
    if (handle(1)) OPEN(GUARD, gpupool_guard, call, handle(0), handle(1)); \
    else OPEN(GUARD, gpupool_guard, call##_blocking, handle(0));           \
  } while (0)

static void do_read(void) {
  if (first_is(BUFFER)) TAKE_GUARD(gpupool_buffer_read);
  else TAKE_GUARD(gpupool_partitioned_read);
}

static void do_write(void) {
  if (first_is(BUFFER)) TAKE_GUARD(gpupool_buffer_write);
  else TAKE_GUARD(gpupool_partitioned_write);
}

static void do_consume(void) { TAKE_GUARD(gpupool_buffer_into_read); }

static void do_guard(void) {
  gpupool_use uses[MAX_WORDS];
  gpupool_view views[MAX_WORDS];
  size_t count = 0;
  for (int i = 1; i < argument_count; i += 2) uses[count++] = (gpupool_use){handle(i + 1), word_is(i, "write")};
  OPEN(GUARD, gpupool_guard, gpupool_stream_guard, handle(0), uses, count, views, count);
  for (size_t i = 0; i < count; i++) give(views[i].ptr);
}

static void do_release(void) {
  check(handle(1) ? gpupool_guard_release_at(handle(0), handle(1)) : gpupool_guard_release_synchronized(handle(0)));
}

static void do_export(void) {
  if (word_is(1, "-")) OPEN(EXPORT, gpupool_export, gpupool_guard_export_to_host, handle(0));
  else OPEN(EXPORT, gpupool_export, gpupool_guard_export, handle(0), number(1));
}

static uint32_t *host_elements(gpupool_guard guard) {
  gpupool_ptr host;
  check(gpupool_guard_host_ptr(guard, &host));
  return (uint32_t *)(uintptr_t)host;
}

static void do_peek(void) { give_elements(host_elements(handle(0)), number(1)); }
static void do_poke(void) { store(host_elements(handle(0)), 1); }

// Scopes, arenas and staging

static void do_scope(void) {
  if (first_is(SCOPE)) OPEN(SCOPE, gpupool_scope, gpupool_scope_scope, handle(0));
  else OPEN(SCOPE, gpupool_scope, gpupool_pool_scope, handle(0), handle(1));
}

static void do_arena(void) {
  OPEN(ARENA, gpupool_arena, gpupool_pool_arena, handle(0), number(1), &SIZED(gpupool_arena_options, .memory = memory(2)));
}

static void do_defrag(void) { check(gpupool_arena_defrag(handle(0), handle(1))); }
static void do_resize(void) { check(gpupool_arena_resize(handle(0), number(2), handle(1))); }

static void do_stage(void) {
  gpupool_stage_options options = SIZED(gpupool_stage_options, .mapped = number(2));
  OPEN(TRANSACTION, gpupool_transaction, gpupool_pool_stage, handle(0), handle(1), &options);
}

static void do_put(void) {
  uint32_t elements[MAX_WORDS];
  GET(gpupool_ptr, gpupool_transaction_put, handle(0), elements, store(elements, 2), number(1));
}

static void do_claim(void) {
  gpupool_staged staged;
  check(gpupool_transaction_alloc(handle(0), (argument_count - 2) * ELEMENT, number(1), &staged));
  store((uint32_t *)(uintptr_t)staged.host, 2);
  give(staged.device);
}

static void do_flush(void) { check(gpupool_transaction_flush(handle(0))); }

// Kernels

static void do_module(void) {
  char path[1024], image[1 << 14];
  snprintf(path, sizeof path, "%s/%s", directory, word(1));
  FILE *file = fopen(path, "r");
  if (!file) fail("cannot open %s", path);
  size_t bytes = fread(image, 1, sizeof image, file);
  fclose(file);
  OPEN(MODULE, gpupool_module, gpupool_pool_load_module, handle(0), image, bytes);
}

static void do_kernel(void) { OPEN(KERNEL, gpupool_kernel, gpupool_module_kernel, handle(0), word(1)); }

static gpupool_arg kernel_argument(int i) {
  if (word_is(i, "int")) return (gpupool_arg){.kind = GPUPOOL_ARG_INT, .int_ = number(i + 1)};
  if (word_is(i, "float")) return (gpupool_arg){.kind = GPUPOOL_ARG_FLOAT, .float_ = number(i + 1)};
  return (gpupool_arg){.kind = word_is(i, "write") ? GPUPOOL_ARG_WRITE : GPUPOOL_ARG_READ, .buffer = handle(i + 1)};
}

static void do_launch(void) {
  gpupool_arg args[MAX_WORDS];
  size_t count = 0;
  for (int i = 4; i < argument_count; i += 2) args[count++] = kernel_argument(i);
  gpupool_dim grid = {.x = number(2)}, block = {.x = number(3)};
  check(gpupool_kernel_launch_with(handle(0), handle(1), grid, block, 0, args, count));
}

// Reports

static void do_size(void) { GET(int64_t, gpupool_parse_size, word(0)); }
static void do_label(void) { check(gpupool_scope_set_label(handle(0), word(1))); }
static void do_available(void) { GET(int64_t, gpupool_pool_available, handle(0)); }

static void do_report(void) {
  char *report;
  check(gpupool_pool_report(handle(0), &report));
  give(strstr(report, word(1)) != NULL);
  gpupool_string_free(report);
}

static FILE *recording;

static void do_record(void) {
  char path[] = P_tmpdir "/recording-XXXXXX";
  if (!(recording = fdopen(mkstemp(path), "r"))) fail("cannot create %s", path);
  gpupool_status status = gpupool_pool_start_recording(handle(0), path);
  unlink(path);
  check(status);
}

static void do_recorded(void) {
  check(gpupool_pool_stop_recording(handle(0)));
  int lines = 0;
  for (int c; (c = fgetc(recording)) != EOF;) lines += c == '\n';
  fclose(recording);
  give(lines);
}

static void do_check(void) {
  int64_t a = number(0), b = number(2);
  bool holds = word_is(1, "==") ? a == b : word_is(1, "!=") ? a != b : word_is(1, "<=") ? a <= b : a % b == 0;
  if (!holds) fail("they are %" PRId64 " and %" PRId64, a, b);
}

#define VERB(name) {#name, do_##name}

void perform(const char *verb) {
  static const struct { const char *name; void (*perform)(void); } verbs[] = {
      VERB(open), VERB(default), VERB(close), VERB(discard), VERB(info), VERB(stats), VERB(limit), VERB(trim),
      VERB(reset), VERB(pressure), VERB(stream), VERB(sync), VERB(fence), VERB(wait), VERB(notify),
      {"stall", stall}, {"resume", resume}, VERB(callbacks), VERB(raw), VERB(aligned), VERB(use), VERB(free),
      VERB(alloc), VERB(wrap), VERB(upload), VERB(download), VERB(fill), VERB(copy), VERB(read), VERB(write),
      VERB(consume), VERB(guard), VERB(release), VERB(peek), VERB(poke), VERB(split), VERB(get), VERB(shares),
      VERB(scope), VERB(arena), VERB(defrag), VERB(resize), VERB(stage), VERB(put), VERB(claim), VERB(flush),
      VERB(module), VERB(kernel), VERB(launch), VERB(check), VERB(export), VERB(size), VERB(label),
      VERB(report), VERB(available), VERB(record), VERB(recorded), VERB(retire), VERB(framework),
      VERB(pin), VERB(unpin), VERB(later), VERB(cap), VERB(capture), VERB(captured),
  };
  for (size_t i = 0; i < sizeof verbs / sizeof *verbs; i++) {
    if (strcmp(verb, verbs[i].name) == 0) {
      verbs[i].perform();
      return;
    }
  }
  fail("there is no such verb");
}
