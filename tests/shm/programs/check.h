#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (1L << 20)
#define CHECK(fact) \
    ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #fact, strerror(errno)), _exit(1)))

static void await_child(void) {
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}
