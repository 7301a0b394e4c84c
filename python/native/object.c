// The base of every class, and what the generated methods do with it. _handle.py has its twin.
#include "native.h"

#include <string.h>
#include <structmember.h>

PyTypeObject *object_type;
void (*discard)(gpupool_handle);

static PyObject *is_finalizing;

// ---- Lifetime ----

PyObject *adopt(PyObject *class, gpupool_handle handle, int flags, PyObject *parents) {
  Object *object = parents ? (Object *)PyType_GenericAlloc((PyTypeObject *)class, 0) : NULL;
  if (!object) {
    Py_XDECREF(parents);
    if (flags & OWNED) WITHOUT_GIL(discard(handle));
    return NULL;
  }
  object->handle = handle;
  object->parents = parents;
  object->owned = (flags & OWNED) != 0;
  object->writable = (flags & WRITABLE) != 0;
  return (PyObject *)object;
}

void discard_all(const Array *handles) {
  for (size_t i = 0; i < handles->len; i++) discard(((gpupool_handle *)handles->buf)[i]);
}

bool revoke_views(PyObject *self) {
  PyObject *result = PyObject_CallMethod(((Object *)self)->views, "revoke", NULL);
  Py_XDECREF(result);
  return result != NULL;
}

void end_object(PyObject *self) {
  Object *object = (Object *)self;
  object->owned = false;
  Py_CLEAR(object->parents);
}

// The limited API of 3.11 has no call for this. An object may die while an exception is under way.
static bool exiting(void) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject *answer = PyObject_CallNoArgs(is_finalizing);
  bool yes = answer == Py_True;
  Py_XDECREF(answer);
  PyErr_Restore(type, value, traceback);
  return yes;
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(((Object *)self)->parents);
  Py_VISIT(((Object *)self)->views);
  Py_VISIT(((Object *)self)->layout);
  return 0;
}

// The handle goes before its parents can, in a cycle too.
static int clear(PyObject *self) {
  Object *object = (Object *)self;
  if (object->owned) {
    object->owned = false;
    if (discard && !exiting()) WITHOUT_GIL(discard(object->handle));
  }
  Py_CLEAR(object->layout);
  Py_CLEAR(object->views);
  Py_CLEAR(object->parents);
  return 0;
}

static void dealloc(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  PyObject_GC_Del(self);
  Py_DECREF(type);
}

// ---- Fields ----

static int replace(PyObject **field, PyObject *value) {
  PyObject *old = *field;
  *field = Py_XNewRef(value);
  Py_XDECREF(old);
  return 0;
}

static PyObject *get_parents(PyObject *self, void *unused) {
  PyObject *parents = ((Object *)self)->parents;
  return parents ? Py_NewRef(parents) : PyTuple_New(0);
}

static int set_parents(PyObject *self, PyObject *parents, void *unused) {
  return replace(&((Object *)self)->parents, parents);
}

static int set_layout(PyObject *self, PyObject *layout, void *unused) {
  return replace(&((Object *)self)->layout, layout);
}

static PyObject *get_layout(PyObject *self, void *unused) {
  if (((Object *)self)->layout) return Py_NewRef(((Object *)self)->layout);
  PyObject *layout = PyObject_CallMethod(self, "_find_layout", NULL);
  if (layout) set_layout(self, layout, NULL);
  return layout;
}

static bool is_exact_fit(PyObject *layout, const Py_buffer *view, bool whole, bool *fits) {
  int64_t nbytes;
  FIELD(layout, "nbytes", to_int64, &nbytes);
  const char *code = "";
  if (!is_bytes(view)) FIELD(layout, "code", to_string, &code); // the layout keeps the text
  *fits = (!whole || view->len == nbytes) && (is_bytes(view) || strcmp(view->format, code) == 0);
  return true;
}

// Lets the plainly right memory through, and leaves the verdict on any other to Layout.check.
bool check_layout(PyObject *self, PyObject *memory, const Py_buffer *view, const char *name,
                  bool whole) {
  PyObject *layout = get_layout(self, NULL);
  bool fits, ok = layout && is_exact_fit(layout, view, whole, &fits);
  if (ok && !fits) {
    PyObject *result = PyObject_CallMethod(layout, "check", "Osi", memory, name, whole);
    ok = result != NULL;
    Py_XDECREF(result);
  }
  Py_XDECREF(layout);
  return ok;
}

// Lets a source with the very same layout through, and leaves any other to Layout.check_source.
bool check_source(PyObject *self, PyObject *source) {
  static PyObject *interned;
  PyObject *layout = intern("check_source", &interned) ? get_layout(self, NULL) : NULL;
  bool ok = layout != NULL;
  if (ok && source != Py_None && ((Object *)source)->layout != layout) {
    PyObject *result = PyObject_CallMethodObjArgs(layout, interned, source, NULL);
    ok = result != NULL;
    Py_XDECREF(result);
  }
  Py_XDECREF(layout);
  return ok;
}

// ---- Methods ----

static bool bad_call(const char *format, const char *method, const void *detail) {
  PyErr_Format(PyExc_TypeError, format, method, detail);
  return false;
}

bool unpack(const Signature *signature, PyObject *const *given, Py_ssize_t count,
            PyObject *keywords, PyObject **args) {
  const char *method = signature->method, *const *names = signature->names;
  if (count > signature->count) {
    PyErr_Format(PyExc_TypeError, "%s() takes at most %zd positional arguments but %zd were given",
                 method, signature->count, count);
    return false;
  }
  for (Py_ssize_t i = 0; i < signature->count; i++) args[i] = i < count ? given[i] : NULL;

  for (Py_ssize_t k = 0, end = keywords ? PyTuple_Size(keywords) : 0; k < end; k++) {
    PyObject *keyword = PyTuple_GetItem(keywords, k);
    Py_ssize_t i = 0;
    while (i < signature->count && PyUnicode_CompareWithASCIIString(keyword, names[i])) i++;
    if (i == signature->count)
      return bad_call("%s() got an unexpected keyword argument %R", method, keyword);
    if (args[i]) return bad_call("%s() got multiple values for argument %R", method, keyword);
    args[i] = given[count + k];
  }
  for (Py_ssize_t i = count; i < signature->required; i++)
    if (!args[i]) return bad_call("%s() missing required argument '%s'", method, names[i]);
  return true;
}

// The destructor is looked up by name, since a subclass may have its own.
PyObject *exit_by(PyObject *self, const char *destructor, PyObject **interned, bool raising) {
  if (!intern(destructor, interned)) return NULL;
  PyObject *result = PyObject_CallMethodObjArgs(self, *interned, NULL);
  PyObject *views = ((Object *)self)->views;
  if (!result && raising && is_set(views) && PyErr_ExceptionMatches(PyExc_BufferError)) {
    PyErr_Clear(); // it would hide the block's own exception
    result = PyObject_CallMethod(views, "take_over", "(O)", self);
  }
  if (!result) return NULL;
  Py_DECREF(result);
  return Py_NewRef(Py_None);
}

// ---- The type ----

static PyObject *enter(PyObject *self, PyObject *unused) { return Py_NewRef(self); }

bool add_object_type(PyObject *module) {
  static PyMemberDef members[] = {
      {"_handle", T_ULONG, offsetof(Object, handle)},
      {"_ending", T_INT, offsetof(Object, ending)},
      {"_owned", T_BOOL, offsetof(Object, owned)},
      {"_writable", T_BOOL, offsetof(Object, writable)},
      {"_views", T_OBJECT, offsetof(Object, views)},
      {0},
  };
  static PyGetSetDef properties[] = {
      {"_parents", get_parents, set_parents},
      {"_layout", get_layout, set_layout},
      {0},
  };
  static PyMethodDef functions[] = {{"__enter__", enter, METH_NOARGS}, {0}};
  static PyType_Slot slots[] = {
      {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse},
      {Py_tp_clear, clear},           {Py_tp_members, members}, {Py_tp_getset, properties},
      {Py_tp_methods, functions},     {0},
  };
  static PyType_Spec spec = {"gpupool._native.Object", sizeof(Object), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

  PyObject *sys = PyImport_ImportModule("sys");
  is_finalizing = sys ? PyObject_GetAttrString(sys, "is_finalizing") : NULL;
  Py_XDECREF(sys);
  object_type = is_finalizing ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
  return object_type && PyModule_AddType(module, object_type) == 0;
}
