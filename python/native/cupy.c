// CuPy's allocator. It is in C so that no Python code runs between taking a block and owning it, or
// when an array dies: a KeyboardInterrupt raised there would be swallowed, and would leak the block.
//
// To be as quick as CuPy's own pool it takes the shortcuts that Cython modules take into each other:
// it calls their exported C functions, and writes the fields of their objects. CuPy promises neither,
// so each shortcut is checked at load, and the public interface serves where a check fails.
#include "native.h"

#include <dlfcn.h>

FUNCTION(framework_alloc);
FUNCTION(framework_free_later);

// _cupy_pool.py gives these. frameworks has the handle for each device that is open.
static PyObject *frameworks, *get_device, *get_current_stream;
static PyTypeObject *memory_pointer;

static struct {
  int (*get_device)(int skip_dispatch); // each function is null if CuPy lacks it
  intptr_t (*get_stream_ptr)(int device);
  bool fields; // BaseMemory and MemoryPointer below are laid out as CuPy's are
} shortcuts;

static PyObject *no_arguments;

static inline void drop(PyObject **object) { Py_XDECREF(*object); }

#define LOCAL __attribute__((cleanup(drop))) PyObject *

// ---- The current device and stream ----

// Returns a C function that a Cython module exports, or null unless it has just that signature.
static void *find_export(const char *module_name, const char *name, const char *signature) {
  LOCAL module = PyImport_ImportModule(module_name);
  LOCAL exports = module ? PyObject_GetAttrString(module, "__pyx_capi__") : NULL;
  LOCAL capsule = exports ? PyMapping_GetItemString(exports, name) : NULL;
  void *function = capsule ? PyCapsule_GetPointer(capsule, signature) : NULL;
  if (!function && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  return function;
}

static bool find_functions(void) {
  shortcuts.get_device =
      find_export("cupy_backends.cuda.api.runtime", "getDevice", "int (int __pyx_skip_dispatch)");
  if (PyErr_Occurred()) return false;
  shortcuts.get_stream_ptr = find_export("cupy_backends.cuda.stream", "get_stream_ptr", "intptr_t (int)");
  return !PyErr_Occurred();
}

static bool find_device(int32_t *device) {
  if (shortcuts.get_device) {
    *device = shortcuts.get_device(0);
    return !PyErr_Occurred();
  }
  LOCAL number = PyObject_CallNoArgs(get_device);
  return number && to_int32(number, "device", device);
}

static bool find_stream(int32_t device, uint64_t *handle) {
  if (shortcuts.get_stream_ptr) {
    *handle = shortcuts.get_stream_ptr(device);
    return !PyErr_Occurred();
  }
  LOCAL number = from_int32(&device);
  LOCAL stream = number ? PyObject_CallFunctionObjArgs(get_current_stream, number, NULL) : NULL;
  if (!stream) return false;
  FIELD(stream, "ptr", to_uint64, handle);
  return true;
}

// ---- Memory: a subclass of CuPy's BaseMemory that owns a block ----

typedef struct {
  gpupool_framework framework;
  gpupool_ptr ptr;
} Block;

static struct {
  PyTypeObject *type;
  Py_ssize_t block_offset; // the size of the base
  newfunc new_base;
  destructor destroy_base;
} memory;

static Block *block_of(PyObject *self) { return (Block *)((char *)self + memory.block_offset); }

static PyObject *new_memory(void) { return memory.new_base(memory.type, no_arguments, NULL); }

// The free is only queued, so it keeps the GIL. It fails only if a device reset has freed the block.
// The class lasts for good, so its count of references does not matter.
static void destroy_memory(PyObject *self) {
  Block *block = block_of(self);
  if (block->ptr) fn_framework_free_later(block->framework, block->ptr);
  memory.destroy_base(self);
}

static bool define_memory(PyObject *base) {
  int64_t base_bytes;
  FIELD(base, "__basicsize__", to_int64, &base_bytes);
  memory.block_offset = base_bytes;
  memory.new_base = PyType_GetSlot((PyTypeObject *)base, Py_tp_new);
  memory.destroy_base = PyType_GetSlot((PyTypeObject *)base, Py_tp_dealloc);
  PyType_Slot slots[] = {{Py_tp_dealloc, destroy_memory}, {0}};
  PyType_Spec spec = {"gpupool.cupy.Memory", base_bytes + sizeof(Block), 0, Py_TPFLAGS_DEFAULT, slots};
  return (memory.type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base)) != NULL;
}

// ---- Filling in a Memory, and making the MemoryPointer to its start ----

typedef struct {
  PyObject_HEAD
  intptr_t ptr;
  size_t size;
  int device_id;
} BaseMemory;

typedef struct {
  PyObject_HEAD
  void *methods;
  intptr_t ptr;
  int device_id;
  PyObject *mem;
} MemoryPointer;

static newfunc new_pointer;

static PyObject *point_by_fields(PyObject *owner, int64_t ptr, int64_t size, int32_t device) {
  MemoryPointer *pointer = (MemoryPointer *)new_pointer(memory_pointer, no_arguments, NULL);
  if (!pointer) return NULL;
  BaseMemory *base = (BaseMemory *)owner;
  base->ptr = pointer->ptr = ptr;
  base->size = size;
  base->device_id = pointer->device_id = device;
  Py_XDECREF(pointer->mem); // Cython starts it as None
  pointer->mem = Py_NewRef(owner);
  return (PyObject *)pointer;
}

static bool set(PyObject *owner, const char *name, int64_t value) {
  LOCAL number = from_int64(&value);
  return number && PyObject_SetAttrString(owner, name, number) == 0;
}

static PyObject *point_publicly(PyObject *owner, int64_t ptr, int64_t size, int32_t device) {
  if (!set(owner, "ptr", ptr) || !set(owner, "size", size) || !set(owner, "device_id", device)) return NULL;
  return PyObject_CallFunction((PyObject *)memory_pointer, "Oi", owner, 0);
}

// Has CuPy fill in a sample, and looks for each value where point_by_fields would put it.
static bool find_fields(void) {
  const int64_t ptr = 0x1122334455667700, size = 0x0102030405060708;
  const int32_t device = 0x0a0b0c0d;
  int64_t pointer_bytes;
  FIELD((PyObject *)memory_pointer, "__basicsize__", to_int64, &pointer_bytes);
  LOCAL owner = new_memory();
  LOCAL sample = owner ? point_publicly(owner, ptr, size, device) : NULL;
  if (!sample) return false;

  const BaseMemory *base = (BaseMemory *)owner;
  const MemoryPointer *pointer = (MemoryPointer *)sample;
  new_pointer = PyType_GetSlot(memory_pointer, Py_tp_new);
  shortcuts.fields = memory.block_offset == sizeof *base && pointer_bytes == sizeof *pointer &&
                     base->ptr == ptr && base->size == (size_t)size && base->device_id == device &&
                     pointer->ptr == ptr && pointer->device_id == device && pointer->mem == owner;
  return true;
}

// ---- malloc ----

static PyObject *allocate(gpupool_framework framework, PyObject *size, int32_t device) {
  int64_t bytes;
  uint64_t stream;
  if (!to_int64(size, "size", &bytes) || !find_stream(device, &stream)) return NULL;
  LOCAL owner = new_memory();
  if (!owner) return NULL;
  Block *block = block_of(owner);
  block->framework = framework;
  CHECK_OR_COLLECT(fn_framework_alloc(framework, bytes, stream, false, &block->ptr));
  return (shortcuts.fields ? point_by_fields : point_publicly)(owner, block->ptr, bytes, device);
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
  int32_t device;
  LOCAL key = find_device(&device) ? from_int32(&device) : NULL;
  if (!key) return NULL;
  PyObject *handle = PyDict_GetItemWithError(frameworks, key); // which cannot fail for an int
  if (!handle) return PyObject_CallMethod(pool, "_malloc_first", "(O)", size);
  PyObject *pointer = allocate(PyLong_AsVoidPtr(handle), size, device);
  return pointer ? pointer : recover(pool, size);
}

// Takes the pool, the objects at the top of this file and BaseMemory, and returns the pool's malloc.
PyObject *new_cupy_malloc(PyObject *module, PyObject *args) {
  static PyMethodDef method = {"malloc", cupy_malloc, METH_O};
  PyObject *pool, *base;
  if (!PyArg_ParseTuple(args, "OO!OOO!O!", &pool, &PyDict_Type, &frameworks, &get_device,
                        &get_current_stream, &PyType_Type, &memory_pointer, &PyType_Type, &base)) {
    return NULL;
  }
  Py_INCREF(args); // keeps them for good, as arrays may outlive any module
  bool ready = (no_arguments = PyTuple_New(0)) && define_memory(base) && find_fields() && find_functions();
  return ready ? PyCFunction_New(&method, pool) : NULL;
}

void bind_cupy(void *library) {
  fn_framework_alloc = dlsym(library, "gpupool_framework_alloc");
  fn_framework_free_later = dlsym(library, "gpupool_framework_free_later");
}
