// An echo through shared memory with plughal's copies and nothing else: no layout, checks or Python.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define POLL_SECONDS 200e-6
#define MOST_THREADS 4

// On cache lines of its own. The two of them come first in the shared memory.
struct bell {
    _Alignas(128) atomic_uint rings;
    _Alignas(128) atomic_uint is_asleep;
};

// One side's view. `own` is its private copy of the message, or NULL if it reads that in place.
struct side {
    struct bell *bells;
    char *request, *reply, *own;
    size_t leaves, leaf_bytes, threads;
};

struct share {
    char *to;
    const char *from;
    size_t nbytes;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void ring(struct bell *bell) {
    bell->rings++;
    if (bell->is_asleep)
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static void await(struct bell *bell, unsigned heard) {
    double end = now() + POLL_SECONDS;
    for (unsigned polls = 1; bell->rings == heard; polls++) {
        if (polls % 256 == 0 && now() > end) {
            bell->is_asleep = 1;
            syscall(SYS_futex, &bell->rings, FUTEX_WAIT, heard, NULL, NULL, 0);
            bell->is_asleep = 0;
        }
    }
}

static void *copy_share(void *argument) {
    struct share *share = argument;
    return memcpy(share->to, share->from, share->nbytes);
}

static void copy_leaf(char *to, const char *from, size_t nbytes, size_t threads) {
    pthread_t helpers[MOST_THREADS];
    struct share shares[MOST_THREADS];
    size_t started = 0, at = 0;
    for (; started + 1 < threads && started + 1 < MOST_THREADS; started++) {
        shares[started] = (struct share){to + at, from + at, nbytes / threads};
        if (pthread_create(&helpers[started], NULL, copy_share, &shares[started]))
            break;
        at += nbytes / threads;
    }
    memcpy(to + at, from + at, nbytes - at);
    while (started)
        pthread_join(helpers[--started], NULL);
}

static void copy(const struct side *side, char *to, const char *from) {
    for (size_t leaf = 0, size = side->leaf_bytes; leaf < side->leaves; leaf++)
        copy_leaf(to + leaf * size, from + leaf * size, size, side->threads);
}

void serve(const struct side *side) {
    for (unsigned heard = 0;; heard++) {
        await(&side->bells[0], heard);
        if (side->own)
            copy(side, side->own, side->request);
        copy(side, side->reply, side->own ? side->own : side->request);
        ring(&side->bells[1]);
    }
}

// Returns the seconds that all the echoes took.
double echo(const struct side *side, const char *payload, size_t repeats) {
    double start = now();
    for (unsigned heard = side->bells[1].rings; repeats--; heard++) {
        copy(side, side->request, payload);
        ring(&side->bells[0]);
        await(&side->bells[1], heard);
        if (side->own)
            copy(side, side->own, side->reply);
    }
    return now() - start;
}
