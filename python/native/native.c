// The module gpupool._native. It does not link to libgpupool.so: the loader hands that to bind.
#include "native.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static __typeof__(gpupool_last_error) *last_error;
static __typeof__(gpupool_last_error_is_hopeless) *last_error_is_hopeless; // null in an older library
static __typeof__(gpupool_string_free) *string_free;
static PyObject *errors;

// ---- Errors ----

static PyObject *new_error(gpupool_status status, PyObject *message) {
  return PyObject_CallMethod(errors, "from_status", "iN", status, message);
}

static void throw(PyObject *error) {
  if (!error) return;
  PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_DECREF(error);
}

PyObject *from_status(const void *in) {
  gpupool_status status = *(const gpupool_status *)in;
  return status ? new_error(status, from_text(last_error())) : Py_NewRef(Py_None);
}

PyObject *raise_status(gpupool_status status) {
  throw(from_status(&status));
  return NULL;
}

static bool invalid(const char *format, ...) {
  PyErr_Clear();
  va_list args;
  va_start(args, format);
  throw(new_error(GPUPOOL_ERR_INVALID_ARGUMENT, PyUnicode_FromFormatV(format, args)));
  va_end(args);
  return false;
}

static bool wrong_type(PyObject *value, const char *name, const char *wanted) {
  PyErr_Clear();
  PyObject *type = PyType_GetName(Py_TYPE(value));
  if (type) PyErr_Format(PyExc_TypeError, "%s must be %s, not %U", name, wanted, type);
  Py_XDECREF(type);
  return false;
}

bool collecting_may_help(gpupool_status status) {
  return status == GPUPOOL_ERR_OUT_OF_MEMORY && !(last_error_is_hopeless && last_error_is_hopeless());
}

// PyGC_Collect would do nothing while the collector is disabled.
bool collect_garbage(void) {
  PyObject *gc = PyImport_ImportModule("gc");
  PyObject *found = gc ? PyObject_CallMethod(gc, "collect", NULL) : NULL;
  Py_XDECREF(gc);
  Py_XDECREF(found);
  return found != NULL;
}

bool has_arity(Py_ssize_t count, Py_ssize_t wanted) {
  if (count != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments, not %zd", wanted, count);
  return count == wanted;
}

bool has_fields(PyObject *fields, const char *name, Py_ssize_t wanted) {
  return (PyTuple_Check(fields) && PyTuple_Size(fields) == wanted) ||
         wrong_type(fields, name, "a tuple of its fields");
}

// ---- Scalars ----

static bool out_of_range(PyObject *value, const char *name, const char *type) {
  return invalid("%s is %S, which is out of range for %s", name, value, type);
}

static bool to_signed(PyObject *value, const char *name, const char *type, long long min,
                      long long max, long long *out) {
  int overflow;
  *out = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (*out == -1 && PyErr_Occurred()) return wrong_type(value, name, "an integer");
  return (!overflow && *out >= min && *out <= max) || out_of_range(value, name, type);
}

#define INTEGER(type, min, max)                                            \
  bool to_##type(PyObject *value, const char *name, void *out) {           \
    long long number;                                                      \
    if (!to_signed(value, name, #type, min, max, &number)) return false;   \
    *(type##_t *)out = (type##_t)number;                                   \
    return true;                                                           \
  }                                                                        \
  PyObject *from_##type(const void *in) { return PyLong_FromLongLong(*(const type##_t *)in); }

INTEGER(uint8, 0, UINT8_MAX)
INTEGER(int32, INT32_MIN, INT32_MAX)
INTEGER(uint32, 0, UINT32_MAX)
INTEGER(int64, INT64_MIN, INT64_MAX)

// These two go through memcpy because handles, which the header makes pointers, share them.
bool to_uint64(PyObject *value, const char *name, void *out) {
  PyObject *index = PyLong_CheckExact(value) ? Py_NewRef(value) : PyNumber_Index(value);
  if (!index) return wrong_type(value, name, "an integer");
  uint64_t number = PyLong_AsUnsignedLong(index);
  Py_DECREF(index);
  memcpy(out, &number, sizeof number);
  return number != UINT64_MAX || !PyErr_Occurred() || out_of_range(value, name, "uint64");
}

PyObject *from_uint64(const void *in) {
  uint64_t number;
  memcpy(&number, in, sizeof number);
  return PyLong_FromUnsignedLong(number);
}

bool to_handle(PyObject *value, const char *name, void *out) {
  if (value != Py_None && !PyObject_TypeCheck(value, object_type))
    return wrong_type(value, name, "a gpupool object");
  gpupool_handle handle = value == Py_None ? NULL : handle_of(value);
  memcpy(out, &handle, sizeof handle);
  return true;
}

PyObject *from_handle(const void *in) { return from_uint64(in); }

bool to_bool(PyObject *value, const char *name, void *out) {
  int truth = PyObject_IsTrue(value);
  *(bool *)out = truth > 0;
  return truth >= 0;
}

PyObject *from_bool(const void *in) { return PyBool_FromLong(*(const bool *)in); }

bool to_double(PyObject *value, const char *name, void *out) {
  double number = *(double *)out = PyFloat_AsDouble(value);
  return number != -1 || !PyErr_Occurred() || wrong_type(value, name, "a float");
}

PyObject *from_double(const void *in) { return PyFloat_FromDouble(*(const double *)in); }

// ---- Strings ----

bool to_string(PyObject *value, const char *name, void *out) {
  if (!PyUnicode_Check(value)) return wrong_type(value, name, "a str");
  Py_ssize_t len;
  const char *text = *(const char **)out = PyUnicode_AsUTF8AndSize(value, &len);
  return text && (strlen(text) == (size_t)len || invalid("%s contains a NUL character", name));
}

bool to_member(PyObject *value, const char *name, const Member *members, int32_t *out) {
  for (const Member *member = members; member->name && PyUnicode_Check(value); member++) {
    *out = member->number;
    if (PyUnicode_CompareWithASCIIString(value, member->name) == 0) return true;
  }
  char choices[512];
  for (size_t i = 0, len = 0; members[i].name && len < sizeof choices; i++)
    len += snprintf(choices + len, sizeof choices - len, "%s'%s'", i ? ", " : "", members[i].name);
  return invalid("%s is %R: it must be one of %s", name, value, choices);
}

PyObject *from_text(const void *in) { return PyUnicode_DecodeUTF8(in, strlen(in), "replace"); }

PyObject *from_owned_string(const void *in) {
  char *text = *(char *const *)in;
  PyObject *string = from_text(text);
  string_free(text);
  return string;
}

// ---- Arrays and buffers ----

void free_array(Array *array) {
  if (array->buf != array->room) PyMem_Free(array->buf);
}

static bool resize(Array *array, size_t len) {
  array->len = len;
  if (len * array->item_bytes > sizeof array->room) array->buf = PyMem_Calloc(len, array->item_bytes);
  if (!array->buf) PyErr_NoMemory();
  return array->buf != NULL;
}

static void *item_at(const Array *array, size_t i) {
  return (char *)array->buf + i * array->item_bytes;
}

bool make_room(Array *array, size_t len) {
  if (!resize(array, len)) return false;
  memset(array->buf, 0, len * array->item_bytes);
  return true;
}

bool to_length(PyObject *value, const char *name, Array *array) {
  long long len;
  return to_signed(value, name, "a length", 0, INT32_MAX, &len) && make_room(array, len);
}

bool to_array(PyObject *items, const char *name, To *convert, Array *array) {
  PyObject *tuple = PySequence_Tuple(items); // converting an item may change a list
  if (!tuple) return false;
  bool ok = resize(array, PyTuple_Size(tuple));
  for (size_t i = 0; ok && i < array->len; i++)
    ok = convert(PyTuple_GetItem(tuple, i), name, item_at(array, i));
  Py_DECREF(tuple);
  return ok;
}

PyObject *from_array(const Array *array, From *convert) {
  PyObject *list = PyList_New(array->len);
  for (size_t i = 0; list && i < array->len; i++) {
    PyObject *item = convert(item_at(array, i));
    if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
  }
  return list;
}

static bool refuse_objects(PyObject *value, const char *name) {
  PyObject *convert = PyImport_ImportModule("gpupool._convert");
  PyObject *result = convert ? PyObject_CallMethod(convert, "refuse_objects", "Os", value, name) : NULL;
  Py_XDECREF(convert);
  Py_XDECREF(result);
  return result != NULL;
}

bool borrow(PyObject *value, const char *name, bool writable, Py_buffer *view) {
  if (!PyObject_CheckBuffer(value)) return wrong_type(value, name, "a bytes-like object");
  if (PyObject_GetBuffer(value, view, PyBUF_FULL_RO) < 0) return false;
  if (!is_bytes(view) && strchr(view->format, 'O') && !refuse_objects(value, name)) return false;
  if (!PyBuffer_IsContiguous(view, 'C')) return invalid("%s is not C-contiguous", name);
  return !(writable && view->readonly) || invalid("%s is read-only", name);
}

// ---- Callbacks ----

bool to_callback(PyObject *value, const char *name, PyObject **out) {
  *out = value == Py_None ? NULL : value;
  return !*out || PyCallable_Check(value) || wrong_type(value, name, "callable");
}

// Takes over args. An exception has no caller to go to, so it goes to sys.unraisablehook.
void run_callback(PyObject *function, PyObject *args) {
  PyObject *result = args ? PyObject_CallObject(function, args) : NULL;
  if (!result) PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  Py_XDECREF(args);
}

void drop_callback(void *function) {
  PyGILState_STATE gil = PyGILState_Ensure();
  Py_DECREF((PyObject *)function);
  PyGILState_Release(gil);
}

// ---- The module ----

static bool find_classes(void) {
  PyObject *package = PyImport_ImportModule("gpupool");
  bool ok = package != NULL;
  for (const Class *class = classes; ok && class->name; class++) {
    PyObject *found = *class->slot = PyObject_GetAttrString(package, class->name);
    ok = found && ((PyType_Check(found) && PyType_IsSubtype((PyTypeObject *)found, object_type)) ||
                   wrong_type(found, class->name, "a class of gpupool"));
  }
  Py_XDECREF(package);
  return ok;
}

// Takes the library's dlopen handle, and returns by name the calls that the library has.
static PyObject *bind(PyObject *module, PyObject *handle) {
  void *library = PyLong_AsVoidPtr(handle);
  if (!library) return NULL;
  last_error = dlsym(library, "gpupool_last_error");
  last_error_is_hopeless = dlsym(library, "gpupool_last_error_is_hopeless");
  string_free = dlsym(library, "gpupool_string_free");
  discard = dlsym(library, "gpupool_discard");
  bind_cupy(library);

  PyObject *bound = PyDict_New();
  for (const Call *call = calls; bound && call->symbol; call++) {
    void *address = dlsym(library, call->symbol);
    if (!address) continue;
    memcpy(call->slot, &address, sizeof address);
    PyObject *function = PyCFunction_New((PyMethodDef *)&call->method, NULL);
    if (!function || PyDict_SetItemString(bound, call->method.ml_name, function) < 0) Py_CLEAR(bound);
    Py_XDECREF(function);
  }
  return bound;
}

// Returns (index, class name, method name) for each method whose call bind has found.
static PyObject *list_methods(PyObject *module, PyObject *unused) {
  PyObject *list = find_classes() ? PyList_New(0) : NULL;
  for (const Method *method = methods; list && method->owner; method++) {
    if (method->needs && !*(void **)method->needs) continue;
    PyObject *item = Py_BuildValue("nss", method - methods, method->owner, method->method.ml_name);
    if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

// Takes an index from list_methods, a class and a docstring, and returns a method for that class.
static PyObject *new_method(PyObject *module, PyObject *args) {
  Py_ssize_t index;
  PyTypeObject *class;
  const char *doc;
  if (!PyArg_ParseTuple(args, "nO!s", &index, &PyType_Type, &class, &doc)) return NULL;
  if (!(methods[index].method.ml_doc = strdup(doc))) return PyErr_NoMemory();
  return PyDescr_NewMethod(class, &methods[index].method);
}

PyMODINIT_FUNC PyInit__native(void) {
  static PyMethodDef functions[] = {
      {"bind", bind, METH_O},
      {"cupy_malloc", new_cupy_malloc, METH_VARARGS},
      {"methods", list_methods, METH_NOARGS},
      {"method", new_method, METH_VARARGS},
      {0},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gpupool._native", .m_size = -1,
                                   .m_methods = functions};
  if (!(errors = PyImport_ImportModule("gpupool._errors"))) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "FINGERPRINT", fingerprint) < 0) Py_CLEAR(module);
  if (module && !add_object_type(module)) Py_CLEAR(module);
  return module;
}
