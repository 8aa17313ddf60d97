/* What _staging.c, which copies on the host, shares with _batch.c, which calls the driver. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* Arrays on their way into one block. */
typedef struct {
    struct Item *items;
    int64_t count;
} Gather;

/* Told the bounds of each chunk of the block as soon as it is whole. After it returns 0 it is told no more. */
typedef int (*Send)(void *context, int64_t start, int64_t end);

/* Needs the GIL, and returns 0 with an exception set. The caller frees `items` with PyMem_Free either way. */
int prepare_gather(Gather *gather, PyObject *arrays, PyObject *table);

/* Needs no GIL, and returns 0 if `send` did. */
int write_gather(const Gather *gather, char *target, int threads, Send send, void *context);

int64_t now(void);
PyObject *submit(PyObject *module, PyObject *arguments);

#pragma GCC visibility pop
