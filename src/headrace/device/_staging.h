/* What the module's parts share: _staging.c reads arrays, _copying.c copies on the host, _batch.c calls the driver. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define KIB 1024
#define BYTES_PER_THREAD (64 * KIB)

/* One array on its way into the block. A row is everything from the innermost padded axis inward. */
typedef struct {
    const char *source;
    int64_t start, size, itemsize, constant, constant_axes;
    const Py_ssize_t *shape;
    const int64_t *padded;
    int axis; /* the innermost padded axis, or -1 */
    int64_t inner; /* bytes of one step along it */
    int landed; /* whether the source is pinned memory that the device will write again */
} Item;

/* Arrays on their way into one block. */
typedef struct {
    Item *items;
    int64_t count;
} Gather;

/* Told the bounds of each chunk of the block as soon as it is whole. After it returns 0 it is told no more. */
typedef int (*Send)(void *context, int64_t start, int64_t end);

/* Needs the GIL, and returns 0 with an exception set. The caller frees `items` with PyMem_Free either way. */
int prepare_gather(Gather *gather, PyObject *arrays, PyObject *table);

/* Needs no GIL, and returns 0 if `send` did. */
int write_gather(const Gather *gather, char *target, int threads, Send send, void *context);

/* The bytes from the first array's start to the last one's end. */
int64_t extent(const Gather *gather);

/* Forgets the helper threads, which a forked child does not have. */
void reset_team(void);

int64_t now(void);
PyObject *submit(PyObject *module, PyObject *arguments);

#pragma GCC visibility pop
