// Make one kernel call for test_portability.py: `run_kernel NAME < image > image`.
//
// The input is the image's size in 64-bit fields, the count of its pointers, the indices of those,
// and the image. A pointer is stored as an offset, and the image starts with the instruction.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

void run_program(void *instructions, long length, const void *openmp, long threads, long timed);

static long *read_fields(long count) {
    long *fields = aligned_alloc(64, (count / 8 + 1) * 64);
    if (fread(fields, 8, count, stdin) != (size_t)count) exit(1);
    return fields;
}

int main(int argc, char **argv) {
    const long *sizes = read_fields(2), *pointers = read_fields(sizes[1]);
    long *image = read_fields(sizes[0]);
    for (long i = 0; i < sizes[1]; i++) image[pointers[i]] += (long)image;
    image[0] = (long)dlsym(dlopen(0, RTLD_NOW), argv[1]);
    run_program(image, 1, 0, 1, 0);
    for (long i = 0; i < sizes[1]; i++) image[pointers[i]] -= (long)image;
    return fwrite(image, 8, sizes[0], stdout) != (size_t)sizes[0];
}
