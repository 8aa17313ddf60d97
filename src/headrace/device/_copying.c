/* Writing arrays into one block, with their padding, on several threads. Nothing here needs the GIL. */
#include "_staging.h"
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#ifdef __SSE2__
#include <immintrin.h>
#define RELAX() _mm_pause()
#define FENCE() _mm_sfence()
#else
#define RELAX() ((void)0)
#define FENCE() ((void)0)
#define demote(from, size) ((void)0)
#endif

#define PAGE 4096
#define MAX_HELPERS 15
#define SPIN_NANOSECONDS 3000000 /* outlasts a short model, since waking a thread costs more than its share of a copy */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    char *target;
    Item *items;
    int64_t count, start, end, piece, pieces;
    int streaming;
    atomic_char *finished;
    _Alignas(64) atomic_llong next;
} Job;

#ifdef __SSE2__
/* Whole cache lines, from four pages in turn: the processor prefetches within a page, so this keeps four going. */
#define STREAM_LINES(store, load, Vector)                                                                  \
    int64_t at = 0;                                                                                        \
    for (; at + 4 * PAGE <= size; at += 4 * PAGE)                                                          \
        for (int64_t lines = at; lines < at + PAGE; lines += 128)                                          \
            for (int64_t page = lines; page < lines + 4 * PAGE; page += PAGE)                              \
                for (size_t i = 0; i < 128 / sizeof(Vector); i++)                                          \
                    store((Vector *)(to + page) + i, load((const Vector *)(from + page) + i));             \
    for (; at < size; at += sizeof(Vector)) store((Vector *)(to + at), load((const Vector *)(from + at)))

static void stream_narrow(char *to, const char *from, int64_t size) {
    STREAM_LINES(_mm_stream_si128, _mm_loadu_si128, __m128i);
}

__attribute__((target("avx512f"))) static void stream_wide(char *to, const char *from, int64_t size) {
    STREAM_LINES(_mm512_stream_si512, _mm512_loadu_si512, __m512i);
}

/* A device writes slowly to lines that a core's own cache holds. Processors without this hint ignore it. */
__attribute__((target("cldemote"))) static void demote(const char *from, int64_t size) {
    for (int64_t at = 0; at < size; at += 64) _cldemote((void *)(from + at));
}
#endif

static void copy_bytes(char *to, const char *from, int64_t size, int streaming) {
#ifdef __SSE2__
    if (streaming && size >= 256) {
        int64_t head = -(uintptr_t)to & 63, lines = (size - head) & ~63;
        memcpy(to, from, head);
        (__builtin_cpu_supports("avx512f") ? stream_wide : stream_narrow)(to + head, from + head, lines);
        to += head + lines, from += head + lines, size -= head + lines;
    }
#endif
    memcpy(to, from, size);
}

static void repeat_bytes(char *to, int64_t size, const char *pattern, int64_t period, int64_t phase) {
    int64_t head = MIN(size, period - phase);
    memcpy(to, pattern + phase, head);
    to += head, size -= head;
    int64_t written = MIN(size, period);
    memcpy(to, pattern, written);
    for (; written < size; written *= 2) memcpy(to + written, to, MIN(written, size - written));
}

/* Writes bytes [low, high) of the padded array. */
static void write_item(const Item *item, char *target, int64_t low, int64_t high, int streaming) {
    if (item->axis < 0) {
        copy_bytes(target + low, item->source + low, high - low, streaming);
        if (item->landed && streaming) demote(item->source + low, high - low);
        return;
    }
    int64_t row_size = item->padded[item->axis] * item->inner, real = item->shape[item->axis] * item->inner;
    while (low < high) {
        int64_t row = low / row_size, at = low % row_size, stop = MIN(row_size, at + high - low), stride = real;
        const char *from = item->source;
        int outside = 0;
        for (int axis = item->axis - 1; axis >= 0; row /= item->padded[axis], stride *= item->shape[axis], axis--) {
            int64_t index = row % item->padded[axis];
            outside |= index >= item->shape[axis] && item->constant_axes >> axis & 1;
            from += MIN(index, item->shape[axis] - 1) * stride;
        }
        int64_t copied = outside ? 0 : MAX(0, MIN(stop, real) - at), tail = at + copied;
        if (copied) copy_bytes(target + low, from + at, copied, streaming);
        if (tail < stop && (outside || item->constant_axes >> item->axis & 1))
            repeat_bytes(target + low + copied, stop - tail, (char *)&item->constant, item->itemsize, tail % item->itemsize);
        else if (tail < stop)
            repeat_bytes(target + low + copied, stop - tail, from + real - item->inner, item->inner, tail % item->inner);
        low += stop - at;
    }
}

static int write_next_piece(Job *job) {
    int64_t piece = atomic_fetch_add(&job->next, 1);
    if (piece >= job->pieces) return 0;
    int64_t low = job->start + piece * job->piece, high = MIN(job->end, low + job->piece), first = 0;
    for (int64_t last = job->count - 1; first < last;) {
        int64_t middle = (first + last) / 2;
        if (job->items[middle].start + job->items[middle].size <= low) first = middle + 1;
        else last = middle;
    }
    for (Item *item = job->items + first; item < job->items + job->count && item->start < high; item++)
        write_item(item, job->target + item->start, MAX(0, low - item->start), MIN(item->size, high - item->start),
                   job->streaming);
    FENCE(); /* streaming stores must land before the piece is called finished */
    atomic_store_explicit(job->finished + piece, 1, memory_order_release);
    return 1;
}

/* The helper threads serve one job at a time; a second caller copies alone. */
static struct {
    atomic_flag taken;
    int started;
    struct { pthread_cond_t woken; atomic_int asleep; } helpers[MAX_HELPERS];
    pthread_mutex_t sleep;
    _Alignas(64) Job *_Atomic job;
    atomic_int wanted;
    atomic_uint generation;
    _Alignas(64) atomic_int inside;
} team;

void reset_team(void) {
    memset(&team, 0, sizeof team);
    pthread_mutex_init(&team.sleep, NULL);
    for (int i = 0; i < MAX_HELPERS; i++) pthread_cond_init(&team.helpers[i].woken, NULL);
}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void wake(int helper) {
    if (helper >= team.wanted || !team.helpers[helper].asleep) return;
    pthread_mutex_lock(&team.sleep);
    team.helpers[helper].asleep = 0;
    pthread_mutex_unlock(&team.sleep);
    pthread_cond_signal(&team.helpers[helper].woken);
}

static void *help(void *argument) {
    int me = (int)(intptr_t)argument;
    unsigned seen = 0;
    for (int64_t rest_at = 0;; RELAX()) {
        unsigned generation = team.generation;
        if (generation != seen && (seen = generation, me < team.wanted)) {
            wake(2 * me + 1), wake(2 * me + 2); /* as a tree, so that the caller pays for one wake-up */
            team.inside++;
            for (Job *job = team.job; job && write_next_piece(job);) {}
            team.inside--;
            rest_at = now() + SPIN_NANOSECONDS;
        } else if (now() > rest_at) {
            pthread_mutex_lock(&team.sleep);
            team.helpers[me].asleep = 1;
            while (team.helpers[me].asleep && team.generation == seen)
                pthread_cond_wait(&team.helpers[me].woken, &team.sleep);
            team.helpers[me].asleep = 0;
            pthread_mutex_unlock(&team.sleep);
        }
    }
    return NULL;
}

static void call_team(Job *job, int helpers) {
    if (team.started < helpers) {
        sigset_t all, previous;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        for (pthread_t thread; team.started < helpers; team.started++) {
            if (pthread_create(&thread, NULL, help, (void *)(intptr_t)team.started)) break;
            pthread_detach(thread);
        }
        pthread_sigmask(SIG_SETMASK, &previous, NULL);
    }
    team.job = job;
    team.wanted = helpers;
    team.generation++;
    wake(0);
}

static void pause_briefly(int *turns) {
    if (++*turns % 1024) RELAX();
    else sched_yield(); /* the thread that we wait for may need this core */
}

int64_t extent(const Gather *gather) {
    const Item *first = gather->items, *last = first + gather->count - 1;
    return gather->count ? last->start + last->size - first->start : 0;
}

int write_gather(const Gather *gather, char *target, int threads, Send send, void *context) {
    if (!gather->count) return 1;
    Item *items = gather->items;
    int64_t count = gather->count, start = items[0].start, size = extent(gather), end = start + size;
    int helpers = MIN(MIN(threads - 1, MAX_HELPERS), size / BYTES_PER_THREAD - 1), sending = 1, turns = 0;
    int64_t piece = size < 1024 * KIB ? 16 * KIB : size < 8192 * KIB ? 32 * KIB : 128 * KIB;
    int64_t chunk = MAX(768 * KIB, MIN(size / 16, 4096 * KIB)), sent = start, whole = 0;
    Job job = {target, items, count, start, end, piece, (size + piece - 1) / piece, .streaming = 1};
    if (size < 2 * BYTES_PER_THREAD || !(job.finished = calloc(job.pieces, sizeof *job.finished))) {
        for (Item *item = items; item < items + count; item++) write_item(item, target + item->start, 0, item->size, 0);
        return !send || send(context, start, end);
    }
    int helped = helpers > 0 && !atomic_flag_test_and_set(&team.taken);
    if (helped) call_team(&job, helpers);
    for (int working = 1; whole < job.pieces;) {
        if (!(working = working && write_next_piece(&job))) pause_briefly(&turns);
        while (whole < job.pieces && atomic_load_explicit(job.finished + whole, memory_order_acquire)) whole++;
        int64_t ready = start + whole * piece;
        if (sending && send && ready - sent >= chunk && whole < job.pieces) {
            sending = send(context, sent, ready);
            sent = ready;
        }
    }
    if (helped) {
        team.job = NULL; /* the job is on this stack, so no helper may still be looking at it */
        while (team.inside) pause_briefly(&turns);
        atomic_flag_clear(&team.taken);
    }
    free(job.finished);
    return sending && (!send || send(context, sent, end));
}
