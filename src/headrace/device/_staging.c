/* The module's functions, which read many NumPy arrays in one call. _copying.c moves their bytes.
 * numpy_staging.py has the same functions in NumPy. Nothing here knows a driver. */
#include "_staging.h"
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <pthread.h>

/* A Python function to call with each chunk's offset and size, and the thread's state while it lacks the GIL. */
typedef struct {
    PyObject *function;
    PyThreadState *thread;
    int64_t end;
} Callback;

static int call_back(void *context, int64_t start, int64_t end) {
    Callback *callback = context;
    if (callback->thread) PyEval_RestoreThread(callback->thread);
    PyObject *result = PyObject_CallFunction(callback->function, "LL", start, end - start);
    Py_XDECREF(result);
    callback->thread = end < callback->end ? PyEval_SaveThread() : NULL;
    return result != NULL;
}

static PyObject *run(const Gather *gather, char *target, int threads, PyObject *send) {
    if (!gather->count) Py_RETURN_NONE;
    int64_t size = extent(gather);
    Callback callback = {send, size < 2 * BYTES_PER_THREAD ? NULL : PyEval_SaveThread(), gather->items->start + size};
    int sent = write_gather(gather, target, threads, send == Py_None ? NULL : call_back, &callback);
    if (callback.thread) PyEval_RestoreThread(callback.thread);
    return sent ? Py_NewRef(Py_None) : NULL;
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    unsigned long long target, source;
    long long size;
    int threads;
    PyObject *send;
    if (!PyArg_ParseTuple(arguments, "KKLiO", &target, &source, &size, &threads, &send)) return NULL;
    Item item = {(char *)source, .size = size, .axis = -1, .landed = send == Py_None};
    return run(&(Gather){&item, size > 0}, (char *)target, threads, send);
}

/* Reads one entry of the table: index, offset, itemsize, constant, constant axes, rank, then the padded shape. */
static int describe(Item *item, PyArrayObject *array, const int64_t *entry) {
    if (!PyArray_Check(array) || !PyArray_IS_C_CONTIGUOUS(array) || PyArray_ITEMSIZE(array) != entry[2] ||
        PyArray_NDIM(array) != entry[5])
        return 0;
    *item = (Item){PyArray_DATA(array), entry[1], entry[2], entry[2], entry[3], entry[4], PyArray_DIMS(array), entry + 6, -1};
    for (int axis = entry[5] - 1; axis >= 0; item->size *= item->padded[axis--]) {
        if (item->shape[axis] == item->padded[axis]) continue;
        if (item->shape[axis] > item->padded[axis] || !item->shape[axis]) return 0;
        if (item->itemsize > 8 && item->constant_axes >> axis & 1) return 0; /* the table holds 8 bytes of constant */
        if (item->axis < 0) item->axis = axis, item->inner = item->size;
    }
    return 1;
}

int prepare_gather(Gather *gather, PyObject *arrays, PyObject *table) {
    *gather = (Gather){NULL, 0};
    if (!PyList_Check(arrays) || !PyBytes_Check(table)) return PyErr_BadArgument();
    const int64_t *entry = (int64_t *)PyBytes_AS_STRING(table), *end = entry + PyBytes_GET_SIZE(table) / 8;
    Py_ssize_t total = PyList_GET_SIZE(arrays);
    if (!(gather->items = PyMem_New(Item, total + 1))) return PyErr_NoMemory() != NULL;
    for (; entry < end && entry[0] < total; entry += 6 + entry[5]) {
        PyObject *array = PyList_GET_ITEM(arrays, entry[0]);
        if (array == Py_None) continue;
        if (!describe(gather->items + gather->count, (PyArrayObject *)array, entry)) break;
        gather->count += gather->items[gather->count].size > 0;
    }
    if (entry < end) PyErr_SetString(PyExc_ValueError, "an array does not fit its place in the block");
    return entry >= end;
}

static PyObject *gather(PyObject *module, PyObject *arguments) {
    unsigned long long target;
    PyObject *arrays, *table, *send;
    int threads;
    if (!PyArg_ParseTuple(arguments, "KOOiO", &target, &arrays, &table, &threads, &send)) return NULL;
    Gather gather;
    PyObject *result = prepare_gather(&gather, arrays, table) ? run(&gather, (char *)target, threads, send) : NULL;
    PyMem_Free(gather.items);
    return result;
}

/* Copies the first `axes` axes of the array, each element of which is `run` bytes in a row. Returns the target's end. */
static char *copy_axes(char *to, const char *from, const npy_intp *shape, const npy_intp *strides, int axes, size_t run) {
    if (!axes) return (char *)memcpy(to, from, run) + run;
    for (npy_intp i = 0; i < *shape; i++) to = copy_axes(to, from + i * *strides, shape + 1, strides + 1, axes - 1, run);
    return to;
}

/* NumPy's own copy gives up the GIL for more than 500 elements. */
static PyObject *clone_array(PyObject *module, PyObject *argument) {
    PyArrayObject *array = (PyArrayObject *)argument;
    if (!PyArray_Check(argument) || PyDataType_REFCHK(PyArray_DESCR(array))) return PyErr_BadArgument(), NULL;
    PyArrayObject *result = (PyArrayObject *)PyArray_NewLikeArray(array, NPY_CORDER, NULL, 0);
    if (!result || !PyArray_SIZE(array)) return (PyObject *)result;
    int axes = PyArray_NDIM(array);
    npy_intp run = PyArray_ITEMSIZE(array);
    while (axes && PyArray_STRIDE(array, axes - 1) == run) run *= PyArray_DIM(array, --axes);
    copy_axes(PyArray_DATA(result), PyArray_DATA(array), PyArray_DIMS(array), PyArray_STRIDES(array), axes, run);
    return (PyObject *)result;
}

static PyObject *inspect(PyObject *module, PyObject *arguments) {
    PyObject *feed, *names, *dtypes;
    if (!PyArg_ParseTuple(arguments, "OO!O!", &feed, &PyTuple_Type, &names, &PyTuple_Type, &dtypes)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(names), words = 0;
    if (!PyDict_CheckExact(feed) || PyDict_GET_SIZE(feed) != count || PyTuple_GET_SIZE(dtypes) != count) Py_RETURN_NONE;
    PyObject *arrays = PyList_New(count);
    if (!arrays) return NULL;
    /* Two passes, so that the cache misses on many arrays overlap. */
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *value = PyDict_GetItemWithError(feed, PyTuple_GET_ITEM(names, i));
        if (!value) goto other;
        PyList_SET_ITEM(arrays, i, Py_NewRef(value));
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)PyList_GET_ITEM(arrays, i);
        PyArray_Descr *wanted = (PyArray_Descr *)PyTuple_GET_ITEM(dtypes, i);
        if (!PyArray_CheckExact(array) || !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISALIGNED(array)) goto other;
        if (PyArray_DESCR(array) != wanted && !(PyArray_DescrCheck(wanted) && PyArray_EquivTypes(PyArray_DESCR(array), wanted)))
            goto other;
        __builtin_prefetch(PyArray_DIMS(array)), __builtin_prefetch(PyArray_DATA(array));
        words += 2 + PyArray_NDIM(array);
    }
    PyObject *key = PyBytes_FromStringAndSize(NULL, words * 8);
    if (!key) goto other;
    int64_t *first = (int64_t *)PyBytes_AS_STRING(key), *word = first, *run = NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)PyList_GET_ITEM(arrays, i);
        int rank = PyArray_NDIM(array), is_same = run && run[1] == rank;
        for (int axis = 0; is_same && axis < rank; axis++) is_same = run[2 + axis] == PyArray_DIM(array, axis);
        if (is_same) {
            run[0]++;
            continue;
        }
        run = word, *word++ = 1, *word++ = rank;
        for (int axis = 0; axis < rank; axis++) *word++ = PyArray_DIM(array, axis);
    }
    if (_PyBytes_Resize(&key, (word - first) * 8)) goto other;
    return Py_BuildValue("NN", key, arrays);
other:
    Py_DECREF(arrays);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"copy", copy, METH_VARARGS}, {"gather", gather, METH_VARARGS}, {"inspect", inspect, METH_VARARGS},
    {"clone", clone_array, METH_O}, {"submit", submit, METH_VARARGS}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_staging", NULL, -1, methods};

PyMODINIT_FUNC PyInit__staging(void) {
    import_array();
    reset_team();
    pthread_atfork(NULL, NULL, reset_team);
    return PyModule_Create(&definition);
}
