// Usage, under `ebbtide run --shm`: dev_shm MEASURE. Prints pairs of the seconds that it takes
// through the library, and through the C library's own functions. The two take turns.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAPPED (64L << 20)
#define OTHER "/usr/include/stdio.h"
#define SECONDS 2

struct way {
    typeof(&open) open;
    typeof(&stat) stat;
    typeof(&pwrite) pwrite;
    typeof(&shm_open) shm_open;
    typeof(&ftruncate) ftruncate;
    char **environment;
};

static struct way way_through(void *library, char **environment) {
    return (struct way){dlsym(library, "open"), dlsym(library, "stat"), dlsym(library, "pwrite"),
                        dlsym(library, "shm_open"), dlsym(library, "ftruncate"), environment};
}

static struct stat status;
static char block[4096];
static int scratch;
static char *memory;

static int segment(struct way *way) {
    int file = way->shm_open("bench", O_RDWR | O_CREAT | O_EXCL, 0600);
    if (file < 0 || shm_unlink("bench") != 0) abort();
    return file;
}

static char *mapped(struct way *way) {
    int file = segment(way);
    if (way->ftruncate(file, MAPPED) != 0) abort();
    char *start = mmap(NULL, MAPPED, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memset(start, 1, MAPPED);
}

static void cold(struct way *way) { munmap(mapped(way), MAPPED); }
static void warm(struct way *way) { memset(memory, 2, MAPPED); }
static void create(struct way *way) { close(segment(way)); }
static void opening(struct way *way) { close(way->open(OTHER, O_RDONLY)); }
static void missing(struct way *way) { way->open(OTHER "x", O_RDONLY); }
static void stating(struct way *way) { way->stat(OTHER, &status); }
static void writing(struct way *way) { way->pwrite(scratch, block, sizeof block, 0); }

static void start(struct way *way) {
    pid_t child;
    char *arguments[] = {"true", NULL};
    if (posix_spawn(&child, "/bin/true", NULL, NULL, arguments, way->environment)) abort();
    wait(NULL);
}

static double seconds_for(void (*work)(struct way *), struct way *way, long count) {
    struct timespec from, to;
    // A new one each time, since the speed depends on where its pages happen to lie.
    if (work == warm) memory = mapped(way);
    clock_gettime(CLOCK_MONOTONIC, &from);
    while (count--) work(way);
    clock_gettime(CLOCK_MONOTONIC, &to);
    if (work == warm) munmap(memory, MAPPED);
    return to.tv_sec - from.tv_sec + (to.tv_nsec - from.tv_nsec) / 1e9;
}

int main(int argument_count, char **arguments) {
    struct { const char *name; void (*work)(struct way *); } *measure = (typeof(*measure)[]){
        {"cold", cold}, {"warm", warm}, {"create", create}, {"start", start},
        {"open", opening}, {"missing", missing}, {"stat", stating}, {"write", writing}};
    if (argument_count != 2) abort();
    while (strcmp(measure->name, arguments[1]) != 0) measure++;
    struct way ours = way_through(RTLD_DEFAULT, environ);
    struct way peer = way_through(dlopen("libc.so.6", RTLD_NOW), (char *[]){NULL});
    scratch = fileno(tmpfile());
    long count = 1;
    seconds_for(measure->work, &ours, 1);
    seconds_for(measure->work, &peer, 1);
    while (seconds_for(measure->work, &peer, count) < 0.0003) count *= 2;
    for (time_t end = time(NULL) + SECONDS; time(NULL) <= end;) {
        // Each goes first as often as the other.
        double with = seconds_for(measure->work, &ours, count);
        double without = seconds_for(measure->work, &peer, count);
        without += seconds_for(measure->work, &peer, count);
        with += seconds_for(measure->work, &ours, count);
        printf("%g %g\n", with / count / 2, without / count / 2);
    }
}
