/* A request's driver calls, made under one release of the GIL. native_batch.py lists them.
 * The GIL cannot simply be kept, since a driver call may wait for a stream callback that needs it. */
#include "_staging.h"
#include <sched.h>

#define NOT_READY 600 /* the same for both vendors */
#define CUDA_UNIFIED_MEMORY 4
#define HIP_ANY_DIRECTION 4

typedef uint64_t Word; /* an address, a size or a handle */
typedef int (*Function)(void);
#define CALL(function, types, ...) ((int(*) types)(void (*)(void))(function))(__VA_ARGS__)

/* In the order of the fields of drivers.entry_points.EntryPoints. */
enum { COPY, COPY_ROWS, FILL, FILL_ROWS, LAUNCH, ORDER, RECORD, QUERY, GET_CURRENT, SET_CURRENT, FUNCTIONS };
enum { GATHER = FUNCTIONS, COPY_TABLE };
#define KERNEL_THREADS 256 /* as in drivers/copy_kernel.py */

typedef struct {
    Function functions[FUNCTIONS];
    Word is_cuda;
    Word current; /* CUDA's context, or HIP's device number */
} Driver;

/* CUDA_MEMCPY2D of cuda.h. */
typedef struct {
    struct {
        size_t x, y;
        int memory_type;
        void *host;
        Word device;
        void *array;
        size_t pitch;
    } source, target;
    size_t width, rows;
} CudaRows;

typedef struct {
    int kind;
    Word words[6];
    Gather gather;
} Step;

typedef struct {
    Driver driver;
    Word stream;
    const Step *step;
    int function, status; /* of the latest call */
    long uploads;
} Batch;

static int call(Batch *batch, int function, const Word *w) {
    Function f = batch->driver.functions[batch->function = function];
    Word stream = batch->stream, is_cuda = batch->driver.is_cuda;
    switch (function) {
    case COPY: /* target, source, size */
        if (is_cuda) return CALL(f, (Word, Word, Word, Word), w[0], w[1], w[2], stream);
        return CALL(f, (Word, Word, Word, int, Word), w[0], w[1], w[2], HIP_ANY_DIRECTION, stream);
    case COPY_ROWS: /* target, its pitch, source, its pitch, width, rows */
        if (is_cuda) {
            CudaRows rows = {.source = {.memory_type = CUDA_UNIFIED_MEMORY, .device = w[2], .pitch = w[3]},
                             .target = {.memory_type = CUDA_UNIFIED_MEMORY, .device = w[0], .pitch = w[1]},
                             .width = w[4], .rows = w[5]};
            return CALL(f, (CudaRows *, Word), &rows, stream);
        }
        return CALL(f, (Word, Word, Word, Word, Word, Word, int, Word), w[0], w[1], w[2], w[3], w[4], w[5],
                    HIP_ANY_DIRECTION, stream);
    case FILL: /* target, byte, size */
        return CALL(f, (Word, int, Word, Word), w[0], w[1], w[2], stream);
    case FILL_ROWS: /* target, pitch, byte, rows of one byte */
        return CALL(f, (Word, Word, int, Word, Word, Word), w[0], w[1], w[2], 1, w[3], stream);
    case ORDER: /* event */
        return CALL(f, (Word, Word, unsigned), stream, w[0], 0);
    default: /* a graph to launch, or an event to record */
        return CALL(f, (Word, Word), w[0], stream);
    }
}

/* The words are cuLaunchKernel, the kernel, its table, the table's rows, and the blocks for each. */
static int copy_table(Batch *batch, const Word *w) {
    const void *parameters[] = {w + 2};
    batch->function = COPY_ROWS;
    return CALL(w[0], (Word, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Word, void *, void *),
                w[1], w[3], w[4], 1, KERNEL_THREADS, 1, 1, 0, batch->stream, parameters, NULL);
}

static int upload(void *context, int64_t start, int64_t end) {
    Batch *batch = context;
    const Word *w = batch->step->words; /* pinned block, device block or 0, threads */
    batch->status = call(batch, COPY, (Word[]){w[1] + start, w[0] + start, end - start});
    batch->uploads += !batch->status;
    return !batch->status;
}

/* Makes `wanted` current, and leaves in it what was. The caller's framework reads that too. */
static int swap_current(const Driver *driver, Word *wanted) {
    Function get = driver->functions[GET_CURRENT], set = driver->functions[SET_CURRENT];
    Word next = *wanted;
    int device = 0, status = driver->is_cuda ? CALL(get, (Word *), wanted) : CALL(get, (int *), &device);
    if (!driver->is_cuda) *wanted = device;
    if (status || *wanted == next) return status;
    return driver->is_cuda ? CALL(set, (Word), next) : CALL(set, (int), next);
}

/* An error counts as not done, so that the ordinary wait meets it and raises it. */
static int spin(const Driver *driver, Word event, int64_t nanoseconds) {
    for (int64_t end = now() + nanoseconds, turn = 1;; turn++) {
        int status = CALL(driver->functions[QUERY], (Word), event);
        if (status != NOT_READY || now() > end) return !status;
        if (turn % 256 == 0) sched_yield();
    }
}

static int read_step(Step *step, PyObject *tuple) {
    Py_ssize_t size = PyTuple_Check(tuple) ? PyTuple_GET_SIZE(tuple) : 0;
    long kind = size ? PyLong_AsLong(PyTuple_GET_ITEM(tuple, 0)) : -1;
    if (kind == GATHER || kind == COPY_TABLE ? size != 6 : kind < 0 || (kind > LAUNCH && kind != RECORD) || size > 7) {
        PyErr_SetString(PyExc_ValueError, "not a step of a batch");
        return 0;
    }
    step->kind = kind;
    for (Py_ssize_t i = 1; i < (kind == GATHER ? 4 : size); i++)
        if ((step->words[i - 1] = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(tuple, i))) == (Word)-1 && PyErr_Occurred())
            return 0;
    return kind != GATHER || prepare_gather(&step->gather, PyTuple_GET_ITEM(tuple, 4), PyTuple_GET_ITEM(tuple, 5));
}

/* submit(entry points, stream, events to follow, steps, event to record, nanoseconds to spin on it)
 * returns (status, the function that gave it, uploads, whether the event is done).
 * It takes each event that the stream now follows out of its list, which tells the caller even after Ctrl-C. */
PyObject *submit(PyObject *module, PyObject *arguments) {
    PyObject *driver, *events, *listed, *result = NULL;
    unsigned long long stream, event;
    long long patience;
    if (!PyArg_ParseTuple(arguments, "SKO!O!KL", &driver, &stream, &PyList_Type, &events, &PyList_Type, &listed, &event,
                          &patience))
        return NULL;
    if (PyBytes_GET_SIZE(driver) != sizeof(Driver)) return PyErr_Format(PyExc_ValueError, "not a table of entry points");
    Batch batch = {.stream = stream, .function = SET_CURRENT};
    memcpy(&batch.driver, PyBytes_AS_STRING(driver), sizeof(Driver));
    Py_ssize_t waits = PyList_GET_SIZE(events), count = waits + PyList_GET_SIZE(listed) + 1, made = 0;
    Step *steps = PyMem_Calloc(count, sizeof(Step));
    if (!steps) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < waits; i++) steps[i] = (Step){ORDER, {PyLong_AsUnsignedLongLong(PyList_GET_ITEM(events, i))}};
    if (PyErr_Occurred()) goto end;
    for (Py_ssize_t i = waits; i < count - 1; i++)
        if (!read_step(steps + i, PyList_GET_ITEM(listed, i - waits))) goto end;
    steps[count - 1] = (Step){RECORD, {event}};

    int is_done = 0;
    Py_BEGIN_ALLOW_THREADS
    Word current = batch.driver.current;
    if (!(batch.status = swap_current(&batch.driver, &current))) {
        for (; made < count; made++) {
            const Step *step = batch.step = steps + made;
            if (step->kind == COPY_TABLE) batch.status = copy_table(&batch, step->words);
            else if (step->kind != GATHER) batch.status = call(&batch, step->kind, step->words);
            else write_gather(&step->gather, (char *)step->words[0], step->words[2], step->words[1] ? upload : NULL, &batch);
            if (batch.status) break;
        }
        is_done = !batch.status && patience && spin(&batch.driver, event, patience);
        if (current != batch.driver.current) swap_current(&batch.driver, &current);
    }
    Py_END_ALLOW_THREADS
    if (!PyList_SetSlice(events, 0, made < waits ? made : waits, NULL))
        result = Py_BuildValue("iilO", batch.status, batch.function, batch.uploads, is_done ? Py_True : Py_False);
end:
    for (Py_ssize_t i = 0; i < count; i++) PyMem_Free(steps[i].gather.items);
    PyMem_Free(steps);
    return result;
}
