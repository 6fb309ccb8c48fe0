// Usage: dev_shm MEASURE. Prints the seconds that one repetition of it takes, at best.
#define _GNU_SOURCE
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

static struct stat status;
static char block[4096], *memory;
static int scratch;

static int segment(void) {
    int file = shm_open("bench", O_RDWR | O_CREAT | O_EXCL, 0600);
    if (file < 0 || shm_unlink("bench") != 0) abort();
    return file;
}

static char *mapped(void) {
    int file = segment();
    if (ftruncate(file, MAPPED) != 0) abort();
    char *start = mmap(NULL, MAPPED, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memset(start, 1, MAPPED);
}

static void cold(void) { munmap(mapped(), MAPPED); }
static void warm(void) { memset(memory ? memory : (memory = mapped()), 2, MAPPED); }
static void create(void) { close(segment()); }
static void opening(void) { close(open(OTHER, O_RDONLY)); }
static void missing(void) { open(OTHER "x", O_RDONLY); }
static void stating(void) { stat(OTHER, &status); }
static void writing(void) { if (pwrite(scratch, block, sizeof block, 0) < 0) abort(); }

static void start(void) {
    pid_t child;
    if (posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ)) abort();
    wait(NULL);
}

static double seconds_for(void (*work)(void), long count) {
    struct timespec from, to;
    clock_gettime(CLOCK_MONOTONIC, &from);
    while (count--) work();
    clock_gettime(CLOCK_MONOTONIC, &to);
    return to.tv_sec - from.tv_sec + (to.tv_nsec - from.tv_nsec) / 1e9;
}

int main(int argument_count, char **arguments) {
    struct { const char *name; void (*work)(void); } *measure = (typeof(*measure)[]){
        {"cold", cold}, {"warm", warm}, {"create", create}, {"start", start},
        {"open", opening}, {"missing", missing}, {"stat", stating}, {"write", writing}};
    if (argument_count != 2) abort();
    while (strcmp(measure->name, arguments[1]) != 0) measure++;
    scratch = fileno(tmpfile());
    long count = 1;
    measure->work();
    while (seconds_for(measure->work, count) < 0.001) count *= 2;
    double best = 1e9;
    for (double spent = 0, took; spent < 0.04; spent += took)
        if ((took = seconds_for(measure->work, count)) < best) best = took;
    printf("%g\n", best / count);
}
