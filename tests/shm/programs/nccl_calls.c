// The system calls by which NCCL shares memory between two ranks, in its order. Only CUDA's are left
// out. For 2.30 they are those of `fillInfo` in init.cc and of `ncclOsShm*` in os/linux.cc.
// Usage: `nccl_calls create MINOR | nccl_calls attach MINOR`, for NCCL 2.11, 2.18 or 2.30. The pipe
// stands in for its bootstrap network.
#include "check.h"

#define SEGMENTS 12
#define BYTES (9 * MIB + 4096)
// A count of the ranks that have yet to attach follows the data.
#define WHOLE (BYTES + sizeof(int))
#define OWNER (S_IRUSR | S_IWUSR)

static int minor;

struct segment {
    dev_t device;
    char path[64];
    int file;
    char *memory;
};

static int *awaited_ranks(struct segment *segment) { return (int *)(segment->memory + BYTES); }
static char *name_of(struct segment *segment) { return segment->path + strlen("/dev/shm/"); }

static void map(struct segment *segment) {
    segment->memory = mmap(NULL, WHOLE, PROT_READ | PROT_WRITE, MAP_SHARED, segment->file, 0);
    CHECK(segment->file >= 0 && segment->memory != MAP_FAILED);
    CHECK(minor > 11 || close(segment->file) == 0);
}

static void make(struct segment *segment, int index) {
    if (minor == 11) {
        sprintf(segment->path, "/dev/shm/nccl-shm-recv-%d", index);
        segment->file = shm_open(name_of(segment), O_CREAT | O_RDWR, OWNER);
        CHECK((errno = posix_fallocate(segment->file, 0, WHOLE)) == 0);
    } else {
        segment->file = mkstemp(strcpy(segment->path, "/dev/shm/nccl-XXXXXX"));
        CHECK((minor == 18 ? ftruncate(segment->file, WHOLE) : fallocate(segment->file, 0, 0, WHOLE)) == 0);
    }
    map(segment);
    // The first is the proxy's pool, which not every rank attaches to.
    *awaited_ranks(segment) = index == 0 ? 2 : 1;
    memset(segment->memory, index, BYTES);
}

static void create(dev_t device) {
    struct segment all[SEGMENTS];
    for (int index = 0; index < SEGMENTS; index++) {
        all[index].device = device;
        make(&all[index], index);
    }
    CHECK(write(1, all, sizeof all) == sizeof all);
    for (struct segment *segment = all; segment < all + SEGMENTS; segment++) {
        for (int waits = 0; __atomic_load_n(segment->memory, __ATOMIC_ACQUIRE) != 'A'; waits++)
            CHECK(waits < 60000 && usleep(1000) == 0);
        CHECK(minor == 11 || close(segment->file) == 0);
        CHECK(*awaited_ranks(segment) == 0 || unlink(segment->path) == 0);
        CHECK(munmap(segment->memory, WHOLE) == 0);
        CHECK(access(segment->path, F_OK) == -1);
    }
}

static void attach(dev_t device) {
    struct segment segment;
    for (int index = 0; index < SEGMENTS; index++) {
        CHECK(fread(&segment, sizeof segment, 1, stdin) == 1 && segment.device == device);
        segment.file = minor == 11 ? shm_open(name_of(&segment), O_CREAT | O_RDWR, OWNER)
                                   : open(segment.path, O_RDWR, OWNER);
        map(&segment);
        if (__atomic_sub_fetch(awaited_ranks(&segment), 1, __ATOMIC_ACQ_REL) == 0)
            CHECK((minor == 11 ? shm_unlink(name_of(&segment)) : unlink(segment.path)) == 0);
        CHECK(segment.memory[BYTES - 1] == index);
        __atomic_store_n(segment.memory, 'A', __ATOMIC_RELEASE);
        CHECK((minor == 11 || close(segment.file) == 0) && munmap(segment.memory, WHOLE) == 0);
    }
    puts("right");
}

int main(int count, char **arguments) {
    struct stat top;
    CHECK(count == 3 && stat("/dev/shm", &top) == 0);
    minor = atoi(arguments[2]);
    (strcmp(arguments[1], "create") == 0 ? create : attach)(top.st_dev);
}
