// Prints what each way of opening /dev/shm/NAME gives: its first bytes, or the error.
#include "check.h"

static void show(int file) {
    char text[16] = "";
    puts(file < 0 || read(file, text, sizeof text - 1) < 0 ? strerror(errno) : text);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && chdir("/dev/shm") == 0);
    show(open(arguments[1], O_RDONLY));
    show(open(arguments[1], O_RDWR | O_CREAT, 0600));
    show(shm_open(arguments[1], O_RDWR | O_CREAT, 0600));
}
