// What the generated calls of the abi3 module use. _convert.py does the same for ctypes.
//
// to_NAME converts an argument, or sets an exception that names it and returns false. from_NAME
// converts a result. Both take untyped pointers, so that arrays can apply them to each element.
#ifndef GPUPOOL_NATIVE_H
#define GPUPOOL_NATIVE_H

#define Py_LIMITED_API 0x030b0000 // the first with the buffer protocol
#include <Python.h>

#include "gpupool.h"

typedef struct {
  PyMethodDef method;
  const char *symbol;
  void *slot; // the function pointer that receives the symbol
} Call;

extern const Call calls[];
extern const char fingerprint[];

#define CALL(name)                              \
  static __typeof__(gpupool_##name) *fn_##name; \
  static PyObject *py_##name(PyObject *module, PyObject *const *args, Py_ssize_t count)

#define ENTRY(name) \
  {{#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}, "gpupool_" #name, &fn_##name}

#define WITHOUT_GIL(statement)                   \
  do {                                           \
    PyThreadState *thread = PyEval_SaveThread(); \
    statement;                                   \
    PyEval_RestoreThread(thread);                \
  } while (0)

#define CHECK(call)                          \
  do {                                       \
    gpupool_status status;                   \
    WITHOUT_GIL(status = call);              \
    if (status) return raise_status(status); \
  } while (0)

// Garbage may be what holds the memory, so running out earns one more try.
#define CHECK_OR_COLLECT(call)                 \
  do {                                         \
    gpupool_status first;                      \
    WITHOUT_GIL(first = call);                 \
    if (first == GPUPOOL_ERR_OUT_OF_MEMORY) {  \
      if (!collect_garbage()) return NULL;     \
      CHECK(call);                             \
    } else if (first) {                        \
      return raise_status(first);              \
    }                                          \
  } while (0)

PyObject *raise_status(gpupool_status status);
bool collect_garbage(void);
bool has_arity(Py_ssize_t count, Py_ssize_t wanted);
bool has_fields(PyObject *fields, const char *name, Py_ssize_t wanted);

typedef bool To(PyObject *value, const char *name, void *out);
typedef PyObject *From(const void *in);

To to_bool, to_uint8, to_int32, to_uint32, to_int64, to_uint64, to_double, to_handle, to_string;
From from_bool, from_uint8, from_int32, from_uint32, from_int64, from_uint64, from_double,
    from_handle, from_text, from_owned_string, from_status;

// Short arrays, the usual kind, stay on the stack.
typedef struct {
  void *buf;
  size_t len, item_bytes;
  uint64_t room[64];
} Array;

#define ARRAY(name, type)                          \
  __attribute__((cleanup(free_array))) Array name; \
  name.buf = name.room, name.item_bytes = sizeof(type)

void free_array(Array *array);
bool to_length(PyObject *value, const char *name, Array *array);
bool to_array(PyObject *items, const char *name, To *convert, Array *array);
PyObject *from_array(const Array *array, From *convert);

#define BORROWED(name) __attribute__((cleanup(PyBuffer_Release))) Py_buffer name = {0}

bool borrow(PyObject *value, const char *name, bool writable, Py_buffer *view);

bool to_callback(PyObject *value, const char *name, PyObject **out);
void run_callback(PyObject *function, PyObject *args);
void drop_callback(void *function);

#endif
