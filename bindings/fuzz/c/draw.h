// Seeded arguments. Most are tame, so that calls get deep; the rest are wild, but only in ways
// that a library can detect. No pointer dangles, and no length overstates a real array by a little.
#ifndef DRAW_H
#define DRAW_H

#include <gpupool.h>

enum { MAX_ELEMENTS = 4 };

// Where the recordings go.
extern const char *scratch_directory;

// Each thread has its own seed, and its own memory for the arguments of one call.
void begin_thread(uint64_t seed);
void end_thread(void);
void begin_call(void);

// Whether the call's receiver cannot be a live handle of its kind.
bool must_fail(void);

// All threads share what calls have returned. A kind is the name of a C type; NULL is any.
void keep_handle(const char *kind, void *handle);
void keep_address(gpupool_ptr address);
void discard_kept(void);

uint64_t draw_below(uint64_t bound);
bool draw_wild(void);
bool draw_bool(void);
int32_t draw_enum(int32_t last);
int64_t draw_number(const char *name);
int64_t draw_timeout(void);
const char *draw_string(const char *name);
void *draw_handle(const char *kind);
void *draw_receiver(const char *kind);
uintptr_t draw_cuda_handle(const char *name);
gpupool_ptr draw_address(void);
gpupool_ptr draw_lent_memory(void);
gpupool_destroy draw_destroy(void);

// This memory ends where an inaccessible page begins, so that going past it crashes.
void *draw_room(size_t bytes);
void *draw_sized(const void *contents, size_t bytes);
void *draw_bytes(void);
size_t draw_byte_count(void);
size_t draw_length(void);

#endif
