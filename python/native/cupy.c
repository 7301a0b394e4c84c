// CuPy's allocator. It is in C so that no Python code runs between taking a block and owning it, or
// when an array dies: a KeyboardInterrupt raised there would be swallowed, and would leak the block.
#include "native.h"

#include <dlfcn.h>

FUNCTION(framework_alloc);
FUNCTION(framework_free_later);

// _cupy_pool.py gives these. frameworks has the handle for each device that is open.
static PyObject *frameworks, *get_device, *get_current_stream, *memory_pointer;

static inline void drop(PyObject **object) { Py_XDECREF(*object); }

#define LOCAL __attribute__((cleanup(drop))) PyObject *

// ---- Memory: a subclass of CuPy's BaseMemory that owns a block ----

typedef struct {
  gpupool_framework framework;
  gpupool_ptr ptr;
} Block;

enum { PTR, SIZE, DEVICE_ID, FIELDS };

static struct {
  PyTypeObject *type;
  Py_ssize_t block_offset; // the base's layout is CuPy's to choose
  newfunc new_base;
  destructor destroy_base;
  PyObject *fields[FIELDS]; // the base's descriptors
  descrsetfunc set_field;
  PyObject *no_arguments;
} memory;

static Block *block_of(PyObject *self) { return (Block *)((char *)self + memory.block_offset); }

// The free is only queued, so it keeps the GIL. It fails only if a device reset has freed the block.
// The class lasts for good, so its count of references does not matter.
static void destroy_memory(PyObject *self) {
  Block *block = block_of(self);
  if (block->ptr) fn_framework_free_later(block->framework, block->ptr);
  memory.destroy_base(self);
}

static bool define_memory(PyObject *base) {
  static const char *const names[FIELDS] = {"ptr", "size", "device_id"};
  int64_t base_bytes;
  FIELD(base, "__basicsize__", to_int64, &base_bytes);
  for (int i = 0; i < FIELDS; i++) {
    if (!(memory.fields[i] = PyObject_GetAttrString(base, names[i]))) return false;
  }
  memory.block_offset = base_bytes;
  memory.new_base = PyType_GetSlot((PyTypeObject *)base, Py_tp_new);
  memory.destroy_base = PyType_GetSlot((PyTypeObject *)base, Py_tp_dealloc);
  memory.set_field = PyType_GetSlot(Py_TYPE(memory.fields[PTR]), Py_tp_descr_set);
  memory.no_arguments = PyTuple_New(0);
  PyType_Slot slots[] = {{Py_tp_dealloc, destroy_memory}, {0}};
  PyType_Spec spec = {"gpupool.cupy.Memory", base_bytes + sizeof(Block), 0, Py_TPFLAGS_DEFAULT, slots};
  return (memory.type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base)) != NULL;
}

static bool set(PyObject *self, int field, PyObject *value) {
  return value && memory.set_field(memory.fields[field], self, value) == 0;
}

// ---- malloc ----

static bool find_stream(PyObject *device, uint64_t *handle) {
  LOCAL stream = PyObject_CallFunctionObjArgs(get_current_stream, device, NULL);
  if (!stream) return false;
  FIELD(stream, "ptr", to_uint64, handle);
  return true;
}

static PyObject *allocate(gpupool_framework framework, PyObject *size, PyObject *device) {
  int64_t bytes;
  uint64_t stream;
  if (!to_int64(size, "size", &bytes) || !find_stream(device, &stream)) return NULL;
  LOCAL owner = memory.new_base(memory.type, memory.no_arguments, NULL);
  if (!owner) return NULL;
  Block *block = block_of(owner);
  block->framework = framework;
  CHECK_OR_COLLECT(fn_framework_alloc(framework, bytes, stream, false, &block->ptr));

  LOCAL address = from_uint64(&block->ptr);
  if (!set(owner, PTR, address) || !set(owner, SIZE, size) || !set(owner, DEVICE_ID, device)) return NULL;
  LOCAL offset = PyLong_FromLong(0);
  return PyObject_CallFunctionObjArgs(memory_pointer, owner, offset, NULL);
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

// Takes the pool, the objects above and BaseMemory, and returns the pool's malloc.
PyObject *new_cupy_malloc(PyObject *module, PyObject *args) {
  static PyMethodDef method = {"malloc", cupy_malloc, METH_O};
  PyObject *pool, *base;
  if (!PyArg_ParseTuple(args, "OO!OOOO!", &pool, &PyDict_Type, &frameworks, &get_device,
                        &get_current_stream, &memory_pointer, &PyType_Type, &base)) {
    return NULL;
  }
  Py_INCREF(args); // keeps them for good, as arrays may outlive any module
  return define_memory(base) ? PyCFunction_New(&method, pool) : NULL;
}

void bind_cupy(void *library) {
  fn_framework_alloc = dlsym(library, "gpupool_framework_alloc");
  fn_framework_free_later = dlsym(library, "gpupool_framework_free_later");
}
