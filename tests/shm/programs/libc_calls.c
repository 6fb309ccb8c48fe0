// Each of the C library's ways to a file, with files that a 64 MiB /dev/shm cannot hold.
#include "check.h"

#define LARGE (65 * MIB)
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
// musl's `nftw` ignores FTW_CHDIR.
#ifdef __GLIBC__
#define DOES_CHDIR 1
#else
#define DOES_CHDIR 0
#endif

// Hidden from the compiler, so that a fortified build calls __open_2.
static volatile int read_write = O_RDWR;
static volatile sig_atomic_t handled;

static void check_is_roomy(int file, const char *path) {
    struct stat by_name, by_file;
    CHECK(file >= 0 && posix_fallocate(file, 0, LARGE) == 0);
    CHECK(lstat(path, &by_name) == 0 && fstat(file, &by_file) == 0);
    CHECK(S_ISREG(by_name.st_mode) && by_name.st_size == LARGE && by_file.st_nlink == 1);
    CHECK(by_name.st_ino == by_file.st_ino && by_name.st_dev == by_file.st_dev);
    CHECK(close(file) == 0 && remove(path) == 0);
}

static void making(void) {
    char template[] = "/dev/shm/XXXXXX.data", plain[] = "XXXXXX";
    int folder = open("/dev/shm", O_RDONLY);
    check_is_roomy(shm_open("/a", O_RDWR | O_CREAT | O_EXCL, 0600), "/dev/shm/a");
    check_is_roomy(creat("/dev/shm/a", 0600), "/dev/shm/a");
    check_is_roomy(openat(folder, "a", O_RDWR | O_CREAT, 0600), "/dev/shm/a");
    check_is_roomy(mkstemps(template, 5), template);
    CHECK(fchdir(folder) == 0);
    check_is_roomy(mkostemp(plain, O_CLOEXEC), plain);

    FILE *stream = fopen("a", "wx");
    CHECK(stream && !fopen("a", "wx") && errno == EEXIST);
    check_is_roomy(dup(fileno(stream)), "a");
    CHECK(freopen("b", "w+", stream) == stream);
    check_is_roomy(dup(fileno(stream)), "b");
    CHECK(fclose(stream) == 0);
}

static void looking(void) {
    struct statvfs room;
    struct dirent *entry;
    char text[8];
    int file = open("a", O_RDWR | O_CREAT, 0600), entries = 0;
    CHECK(fstatvfs(file, &room) == 0 && room.f_bavail * room.f_frsize > LARGE);
    CHECK(readlink("a", text, sizeof text) == -1 && errno == EINVAL);
    CHECK(strcmp(realpath("../shm/a", NULL), "/dev/shm/a") == 0);
    for (DIR *listing = opendir("."); (entry = readdir(listing));)
        entries += entry->d_type == DT_REG;
    CHECK(entries == 1);

    // A record lock goes when any descriptor of its file is closed, so we must close none.
    CHECK(lockf(file, F_LOCK, 0) == 0 && access("a", R_OK) == 0);
    int again = open("a", read_write | O_NOFOLLOW);
    if (fork() == 0)
        _exit(lockf(open("a", O_RDWR), F_TLOCK, 0) == 0);
    await_child();
    check_is_roomy(again, "a");
    close(file);
}

static int regular_files;

static int count_file(const char *path, const struct stat *status, int kind) {
    if (kind == FTW_F)
        CHECK(S_ISREG(status->st_mode) && status->st_size == LARGE && status->st_nlink == 1);
    regular_files += kind == FTW_F;
    return 0;
}

static int count_file_at(const char *path, const struct stat *status, int kind, struct FTW *at) {
    CHECK((kind == FTW_SL) == (strcmp(path + at->base, "link") == 0));
    return count_file(path, status, kind);
}

static int is_regular(const struct dirent *entry) { return entry->d_type == DT_REG; }

static void walking(void) {
    struct dirent **entries, room, *entry;
    glob_t found;
    CHECK(mkdir("tree", 0700) == 0);
    for (const char **path = (const char *[]){"tree/b", "tree/a", "tree/c", NULL}; *path; path++)
        CHECK(close(creat(*path, 0600)) == 0 && truncate(*path, LARGE) == 0);

    CHECK(ftw("/dev/shm", count_file, 4) == 0 && nftw("tree", count_file_at, 4, 0) == 0);
    CHECK(symlink("a", "tree/link") == 0);
    CHECK(nftw("/dev/shm", count_file_at, 4, FTW_PHYS | FTW_MOUNT | FTW_DEPTH) == 0);
    CHECK(nftw("tree", count_file_at, 4, FTW_PHYS | (DOES_CHDIR ? FTW_CHDIR : 0)) == 0);
    for (DIR *listing = opendir("tree"); readdir_r(listing, &room, &entry) == 0 && entry;)
        regular_files += is_regular(entry);
    CHECK(regular_files == 5 * 3);

    CHECK(scandir(".", &entries, is_regular, alphasort) == 0);
    CHECK(scandir("/dev/shm/tree", &entries, is_regular, alphasort) == 3);
    for (int index = 0; index < 3; index++) CHECK(entries[index]->d_name[0] == 'a' + index);
    CHECK(glob("tree/*", GLOB_MARK, NULL, &found) == 0 && found.gl_pathc == 4);
    for (char **path = found.gl_pathv; *path; path++) CHECK(unlink(*path) == 0);
    CHECK(rmdir("tree") == 0);
}

static void on_alarm(int number) {
    int before = errno, file = open("/dev/shm/alarm", O_RDWR | O_CREAT | O_EXCL, 0600);
    CHECK(number == SIGALRM && file >= 0 && close(file) == 0 && unlink("/dev/shm/alarm") == 0);
    handled++;
    errno = before;
}

static void interrupted(void) {
    struct sigaction action = {.sa_handler = on_alarm};
    struct itimerval soon = {.it_value.tv_usec = 200};
    sigaction(SIGALRM, &action, NULL);
    for (int round = 0; round < 50; round++)
        for (setitimer(ITIMER_REAL, &soon, NULL); handled == round;) {
            int file = shm_open("loop", O_RDWR | O_CREAT | O_EXCL, 0600);
            CHECK(file >= 0 && close(file) == 0 && shm_unlink("loop") == 0);
        }
}

static void *wait_in_open(void *path) {
    open(path, O_RDONLY);
    return NULL;
}

static void cancelled(void) {
    pthread_t thread;
    void *result;
    CHECK(mkfifo("/dev/shm/pipe", 0600) == 0);
    CHECK(pthread_create(&thread, NULL, wait_in_open, "/dev/shm/pipe") == 0);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
    CHECK(result == PTHREAD_CANCELED && unlink("/dev/shm/pipe") == 0);
}

int main(void) {
    making();
    looking();
    walking();
    interrupted();
    cancelled();
    puts("right");
}
