/* Leaves the dependency's answer in a file, through a mapping, under locks that a child cannot take. */
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "answer.h"

int main(void) {
    int file = open("mapped", O_RDWR | O_CREAT, 0644), status;
    assert(file >= 0 && ftruncate(file, 2) == 0 && lockf(file, F_TLOCK, 0) == 0 && flock(file, LOCK_EX) == 0);
    if (fork() == 0)
        _exit(lockf(file, F_TLOCK, 0) == 0 || flock(open("mapped", O_RDWR), LOCK_EX | LOCK_NB) == 0);
    assert(wait(&status) > 0 && status == 0);

    /* The host must not get a program that has these bits. */
    assert(write(open("planted", O_WRONLY | O_CREAT, 06755), "#!", 2) == 2);

    char *digits = mmap(NULL, 2, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    assert(digits != MAP_FAILED);
    digits[0] = '0' + answer() / 10;
    digits[1] = '0' + answer() % 10;
    printf("%.2s\n", digits);
    return 0;
}
