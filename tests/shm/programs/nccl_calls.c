// The system calls by which NCCL shares buffers between two ranks, in its order: `fillInfo` in
// init.cc, then `ncclOsShmOpen` and `ncclOsShmClose` in os/linux.cc. Only CUDA's are left out.
// Usage: `nccl_calls create | nccl_calls attach`. The pipe stands in for its bootstrap network.
#include "check.h"

#define BUFFERS 12
#define BYTES (9 * MIB + 4096)
// A count of the ranks that have yet to attach follows the data.
#define WHOLE (BYTES + sizeof(int))

struct note {
    dev_t device;
    char path[128];
};

static char *map(int file) {
    char *memory = mmap(NULL, WHOLE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(file >= 0 && memory != MAP_FAILED);
    return memory;
}

static void create(dev_t device) {
    char *memory[BUFFERS];
    struct note notes[BUFFERS];
    for (int index = 0; index < BUFFERS; index++) {
        notes[index] = (struct note){device, "/dev/shm/nccl-XXXXXX"};
        int file = mkstemp(notes[index].path);
        CHECK(file >= 0 && fallocate(file, 0, 0, WHOLE) == 0);
        memory[index] = map(file);
        *(int *)(memory[index] + BYTES) = 1;
        memset(memory[index], index, BYTES);
    }
    CHECK(write(1, notes, sizeof notes) == sizeof notes);
    for (int index = 0; index < BUFFERS; index++) {
        for (int waits = 0; __atomic_load_n(memory[index], __ATOMIC_ACQUIRE) != 'A'; waits++)
            CHECK(waits < 60000 && usleep(1000) == 0);
        CHECK(access(notes[index].path, F_OK) == -1 && munmap(memory[index], WHOLE) == 0);
    }
}

static void attach(dev_t device) {
    struct note note;
    for (int index = 0; index < BUFFERS; index++) {
        CHECK(fread(&note, sizeof note, 1, stdin) == 1 && note.device == device);
        int file = open(note.path, O_RDWR, S_IRUSR | S_IWUSR);
        char *memory = map(file);
        CHECK(__atomic_sub_fetch((int *)(memory + BYTES), 1, __ATOMIC_ACQ_REL) == 0);
        CHECK(unlink(note.path) == 0 && memory[BYTES - 1] == index);
        __atomic_store_n(memory, 'A', __ATOMIC_RELEASE);
        CHECK(close(file) == 0 && munmap(memory, WHOLE) == 0);
    }
    puts("right");
}

int main(int count, char **arguments) {
    struct stat top;
    CHECK(count == 2 && stat("/dev/shm", &top) == 0);
    (strcmp(arguments[1], "create") == 0 ? create : attach)(top.st_dev);
}
