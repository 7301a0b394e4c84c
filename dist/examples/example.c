// Uploads on one stream and copies on another, with no wait between them.
//
//     cc example.c $(pkg-config --cflags --libs "$GPUPOOL/lib/pkgconfig/gpupool.pc")
#include <gpupool.h>
#include <stdio.h>

#define TRY(call) if ((call) != GPUPOOL_OK) return fprintf(stderr, "%s\n", gpupool_last_error()), 1

int main(void) {
  if (gpupool_abi_version() != GPUPOOL_ABI_VERSION) {
    fprintf(stderr, "libgpupool.so has ABI version %u, not %d: rebuild this program with that library's gpupool.h\n",
            (unsigned)gpupool_abi_version(), GPUPOOL_ABI_VERSION);
    return 1;
  }

  gpupool_pool pool;
  gpupool_stream first, second;
  gpupool_buffer x, y;
  gpupool_device_info info = {.struct_size = sizeof info};
  int32_t in[] = {1, 2, 3, 4}, out[4];

  TRY(gpupool_open("auto", NULL, &pool));
  TRY(gpupool_pool_new_stream(pool, &first));
  TRY(gpupool_pool_new_stream(pool, &second));
  TRY(gpupool_pool_alloc(pool, 4, sizeof *in, first, NULL, &x));
  TRY(gpupool_pool_alloc(pool, 4, sizeof *in, second, NULL, &y));
  TRY(gpupool_buffer_upload(x, in, sizeof in, first, 0));
  TRY(gpupool_buffer_copy_from(y, x, second));
  TRY(gpupool_buffer_download(y, out, sizeof out, 0));
  TRY(gpupool_pool_get_info(pool, &info));
  printf("%d %d %d %d on %s\n", out[0], out[1], out[2], out[3], info.device);
  TRY(gpupool_pool_close(pool));
}
