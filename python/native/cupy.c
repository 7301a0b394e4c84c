// CuPy's allocator. It is in C so that no Python code runs between taking a block and owning it, or
// when an array dies: a KeyboardInterrupt raised there would be swallowed, and would leak the block.
#include "native.h"

#include <dlfcn.h>

FUNCTION(framework_alloc);
FUNCTION(framework_free_later);

// _cupy_pool.py gives these. frameworks has the handle for each device that is open.
static PyObject *frameworks, *get_device, *get_current_stream, *unowned_memory, *memory_pointer;

static inline void drop(PyObject **object) { Py_XDECREF(*object); }

#define LOCAL __attribute__((cleanup(drop))) PyObject *

// This only queues the free, so it keeps the GIL. It fails only if a device reset has freed the block.
static void free_block(PyObject *owner) {
  fn_framework_free_later(PyCapsule_GetContext(owner), (uintptr_t)PyCapsule_GetPointer(owner, NULL));
}

static PyObject *own_block(gpupool_framework framework, gpupool_ptr ptr) {
  if (!ptr) return Py_NewRef(Py_None);
  PyObject *owner = PyCapsule_New((void *)ptr, NULL, free_block);
  if (owner) {
    PyCapsule_SetContext(owner, framework);
  } else {
    fn_framework_free_later(framework, ptr);
  }
  return owner;
}

static bool find_stream(PyObject *device, uint64_t *handle) {
  LOCAL stream = PyObject_CallFunctionObjArgs(get_current_stream, device, NULL);
  if (!stream) return false;
  FIELD(stream, "ptr", to_uint64, handle);
  return true;
}

static PyObject *allocate(gpupool_framework framework, PyObject *size, PyObject *device) {
  int64_t bytes;
  uint64_t stream;
  gpupool_ptr ptr;
  if (!to_int64(size, "size", &bytes) || !find_stream(device, &stream)) return NULL;
  CHECK_OR_COLLECT(fn_framework_alloc(framework, bytes, stream, false, &ptr));

  LOCAL owner = own_block(framework, ptr);
  LOCAL address = owner ? from_uint64(&ptr) : NULL;
  LOCAL memory = address ? PyObject_CallFunctionObjArgs(unowned_memory, address, size, owner, device, NULL) : NULL;
  LOCAL offset = memory ? PyLong_FromLong(0) : NULL;
  return offset ? PyObject_CallFunctionObjArgs(memory_pointer, memory, offset, NULL) : NULL;
}

// Hands the exception that is being raised to the pool, which retries or raises CuPy's own.
static PyObject *recover(PyObject *pool, PyObject *size) {
  LOCAL type = NULL;
  LOCAL error = NULL;
  LOCAL traceback = NULL;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  return PyObject_CallMethod(pool, "_recover", "OO", size, error);
}

static PyObject *cupy_malloc(PyObject *pool, PyObject *size) {
  LOCAL device = PyObject_CallNoArgs(get_device);
  if (!device) return NULL;
  PyObject *handle = PyDict_GetItem(frameworks, device);
  if (!handle) return PyObject_CallMethod(pool, "_malloc_first", "(O)", size);
  PyObject *pointer = allocate(PyLong_AsVoidPtr(handle), size, device);
  return pointer ? pointer : recover(pool, size);
}

// Takes the pool and the objects above, and returns the pool's malloc.
PyObject *new_cupy_malloc(PyObject *module, PyObject *args) {
  static PyMethodDef method = {"malloc", cupy_malloc, METH_O};
  PyObject *pool;
  if (!PyArg_ParseTuple(args, "OO!OOOO", &pool, &PyDict_Type, &frameworks, &get_device,
                        &get_current_stream, &unowned_memory, &memory_pointer)) {
    return NULL;
  }
  Py_INCREF(args); // keeps them for good, as arrays may outlive any module
  return PyCFunction_New(&method, pool);
}

void bind_cupy(void *library) {
  fn_framework_alloc = dlsym(library, "gpupool_framework_alloc");
  fn_framework_free_later = dlsym(library, "gpupool_framework_free_later");
}
