// What the generated calls and methods of the abi3 module use. _convert.py is ctypes' twin.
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

#define FUNCTION(name) static __typeof__(gpupool_##name) *fn_##name

#define CALL(name) \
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

// Garbage may be what holds the memory, so running out earns one more try, unless it is hopeless.
#define CHECK_OR_COLLECT(call)                 \
  do {                                         \
    gpupool_status first;                      \
    WITHOUT_GIL(first = call);                 \
    if (collecting_may_help(first)) {          \
      if (!collect_garbage()) return NULL;     \
      CHECK(call);                             \
    } else if (first) {                        \
      return raise_status(first);              \
    }                                          \
  } while (0)

#define UNDO_IF_INTERRUPTED(undo)   \
  do {                              \
    if (PyErr_CheckSignals() < 0) { \
      WITHOUT_GIL(undo);            \
      return NULL;                  \
    }                               \
  } while (0)

PyObject *raise_status(gpupool_status status);
bool collecting_may_help(gpupool_status status);
bool collect_garbage(void);
bool has_arity(Py_ssize_t count, Py_ssize_t wanted);
bool has_fields(PyObject *fields, const char *name, Py_ssize_t wanted);

typedef bool To(PyObject *value, const char *name, void *out);
typedef PyObject *From(const void *in);

To to_bool, to_uint8, to_int32, to_uint32, to_int64, to_uint64, to_double, to_handle, to_string;
From from_bool, from_uint8, from_int32, from_uint32, from_int64, from_uint64, from_double,
    from_handle, from_text, from_owned_string, from_status;

typedef struct {
  const char *name;
  int32_t number;
} Member;

bool to_member(PyObject *value, const char *name, const Member *members, int32_t *out);

static inline bool intern(const char *name, PyObject **interned) {
  return *interned || (*interned = PyUnicode_InternFromString(name));
}

// Converts an attribute of a record, or returns false.
#define FIELD(record, name, convert, out)                                                  \
  do {                                                                                     \
    static PyObject *interned;                                                             \
    PyObject *field = intern(name, &interned) ? PyObject_GetAttr(record, interned) : NULL; \
    bool converted = field && convert(field, name, out);                                   \
    Py_XDECREF(field);                                                                     \
    if (!converted) return false;                                                          \
  } while (0)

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
bool make_room(Array *array, size_t len);
bool to_length(PyObject *value, const char *name, Array *array);
bool to_array(PyObject *items, const char *name, To *convert, Array *array);
PyObject *from_array(const Array *array, From *convert);

#define BORROWED(name) __attribute__((cleanup(PyBuffer_Release))) Py_buffer name = {0}

bool borrow(PyObject *value, const char *name, bool writable, Py_buffer *view);

static inline bool is_bytes(const Py_buffer *view) {
  return !view->format || (view->format[0] == 'B' && !view->format[1]);
}

bool to_callback(PyObject *value, const char *name, PyObject **out);
void run_callback(PyObject *function, PyObject *args);
void drop_callback(void *function);

// ---- Objects: see _handle.py for the fields ----

typedef struct {
  PyObject_HEAD
  gpupool_handle handle;
  PyObject *parents, *views, *layout; // each may be null
  int ending;
  char owned, writable;
} Object;

enum { OWNED = 1, WRITABLE = 2 };

extern PyTypeObject *object_type;
extern void (*discard)(gpupool_handle);

void discard_all(const Array *handles);
bool add_object_type(PyObject *module);
PyObject *adopt(PyObject *class, gpupool_handle handle, int flags, PyObject *parents); // steals them
bool revoke_views(PyObject *self);
bool check_layout(PyObject *self, PyObject *memory, const Py_buffer *view, const char *name,
                  bool whole);
bool check_source(PyObject *self, PyObject *source);
void end_object(PyObject *self);

static inline gpupool_handle handle_of(PyObject *self) { return ((Object *)self)->handle; }

// Returns a tuple of up to two parents, either of which may be null, and then the parents of each.
static inline PyObject *lineage(Py_ssize_t count, PyObject *const *parents) {
  PyObject *items[4] = {0};
  for (Py_ssize_t i = 0; i < count; i++) {
    items[i] = parents[i] ? parents[i] : Py_None;
    PyObject *theirs = items[i] == Py_None ? NULL : ((Object *)items[i])->parents;
    items[count + i] = Py_NewRef(theirs ? theirs : Py_None); // packing may run finalizers
  }
  PyObject *tuple = PyTuple_Pack(2 * count, items[0], items[1], items[2], items[3]);
  for (Py_ssize_t i = 0; i < count; i++) Py_DECREF(items[count + i]);
  return tuple;
}

#define LINEAGE(count, ...) lineage(count, (PyObject *[2]){__VA_ARGS__})

static inline void stop_ending(Object **object) { (*object)->ending--; }

// Revokes the views, and keeps other threads from opening any until the method returns.
#define REVOKE_VIEWS(self)                                                \
  __attribute__((cleanup(stop_ending))) Object *ending = (Object *)self; \
  ending->ending++;                                                       \
  if (is_set(ending->views) && !revoke_views(self)) return NULL

// ---- cupy.c ----

PyObject *new_cupy_malloc(PyObject *module, PyObject *args);
void bind_cupy(void *library);

// ---- Methods ----

typedef struct {
  const char *name;
  PyObject **slot; // receives the public class
} Class;

typedef struct {
  PyMethodDef method;
  const char *owner;
  void *needs; // the function pointer that must have found its symbol, if any
} Method;

typedef struct {
  const char *method;
  Py_ssize_t required, count;
  const char *const *names;
} Signature;

extern const Class classes[];
extern Method methods[];

#define METHOD(name)                                                                       \
  static PyObject *method_##name(PyObject *self, PyObject *const *given, Py_ssize_t count, \
                                 PyObject *keywords)

#define METHOD_ENTRY(owner, name, call) \
  {{name, (PyCFunction)(void (*)(void))method_##call, METH_FASTCALL | METH_KEYWORDS}, owner, &fn_##call}

// Declares args, which has an item for each parameter named: its argument, or null if left out.
#define UNPACK(method, required, ...)                                                 \
  static const char *const names[] = {NULL, ##__VA_ARGS__};                           \
  enum { PARAMETERS = sizeof names / sizeof *names - 1 };                             \
  static const Signature signature = {method, required, PARAMETERS, names + 1};       \
  PyObject *unpacked[PARAMETERS + 1], *const *args __attribute__((unused)) = given;   \
  if (keywords || count != PARAMETERS) {                                              \
    if (!unpack(&signature, given, count, keywords, unpacked)) return NULL;           \
    args = unpacked;                                                                  \
  }

bool unpack(const Signature *signature, PyObject *const *given, Py_ssize_t count,
            PyObject *keywords, PyObject **args);

static inline bool is_set(PyObject *arg) { return arg && arg != Py_None; }

#define EXIT(name, destructor)                                                             \
  static PyObject *exit_##name(PyObject *self, PyObject *const *given, Py_ssize_t count) { \
    static PyObject *interned;                                                             \
    return exit_by(self, destructor, &interned, count && given[0] != Py_None);             \
  }

#define EXIT_ENTRY(owner, name) \
  {{"__exit__", (PyCFunction)(void (*)(void))exit_##name, METH_FASTCALL}, owner, NULL}

PyObject *exit_by(PyObject *self, const char *destructor, PyObject **interned, bool raising);

#endif
