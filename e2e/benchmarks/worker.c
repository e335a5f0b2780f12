/* The timed loops of the benchmark.
 *
 *   worker OPERATION PROCESSES FILE_BYTES CAP_SECONDS < paths
 *
 * Paths come one per line; process p takes lines p, p + PROCESSES, and so on.
 * No new work is begun after CAP_SECONDS. The result is one line of JSON.
 *
 * File contents are incompressible and depend on the file's name and the offset: a fixed
 * random block, with a stamp at the start of every 4 KiB page. Every read checks
 * the stamps, which costs next to nothing; "verify" compares every byte.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 1 << 20, PAGE = 4096, WORD = sizeof(uint64_t) };
enum { RECORD = 47008 };     /* the size of a transfer in IO500's ior-hard */
enum { STALE_SECONDS = 10 }; /* how long another client's closed file may stay out of sight */

/* One process's progress, in memory shared with the parent. */
struct tally {
    uint64_t files, bytes;
    uint64_t stale; /* files of its partner that were missing or short at the first look */
    bool capped;
    sem_t closed; /* posted for each file that its partner may now read */
};

static uint64_t pattern[BLOCK / WORD], buffer[BLOCK / WORD];
static uint64_t file_bytes;
static double deadline;
static char **paths;
static size_t processes;
static struct tally *tallies;
/* This process's number, its tally, and the line that it is working on. */
static size_t rank, line_number;
static struct tally *tally;

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static bool out_of_time(void)
{
    return tally->capped = now() > deadline;
}

static size_t next_block(uint64_t offset, uint64_t size)
{
    return size - offset < BLOCK ? size - offset : BLOCK;
}

/* ---- File contents ---- */

/* Only the file's name counts, so that the key is the same on every mount. */
static uint64_t path_key(const char *path)
{
    uint64_t key = 0;
    path = basename(path);
    while (*path)
        key = key * 1000003 + (unsigned char)*path++;
    return key * 0x9e3779b97f4a7c15;
}

static void stamp(uint64_t key, uint64_t offset, size_t length)
{
    for (size_t at = 0; at < length; at += PAGE)
        pattern[at / WORD] = key + offset + at;
}

/* Checks `buffer`, which was read from `offset` of the file. */
static void check(const char *path, uint64_t offset, size_t length, bool every_byte)
{
    bool good = true;
    stamp(path_key(path), offset, length);
    if (every_byte)
        good = memcmp(buffer, pattern, length) == 0;
    else
        for (size_t at = 0; at < length; at += PAGE)
            good &= buffer[at / WORD] == pattern[at / WORD];
    if (!good)
        errx(1, "WRONG DATA in %s, in the block at byte %ju", path, (uintmax_t)offset);
}

/* ---- Operations, each on one path ---- */

static int open_file(const char *path, int flags)
{
    int fd = open(path, flags, 0644);
    if (fd < 0)
        err(1, "open %s", path);
    return fd;
}

static void finish_file(const char *path, int fd)
{
    if (close(fd) < 0)
        err(1, "close %s", path);
    tally->files++;
}

static void write_file(const char *path, bool durable)
{
    int fd = open_file(path, O_WRONLY | O_CREAT | O_EXCL);
    for (uint64_t offset = 0; offset < file_bytes; offset += BLOCK) {
        if (offset > 0 && out_of_time())
            break;
        size_t length = next_block(offset, file_bytes);
        stamp(path_key(path), offset, length);
        if (write(fd, pattern, length) != (ssize_t)length)
            err(1, "write %s", path);
        tally->bytes += length;
    }
    if (durable && fsync(fd) < 0)
        err(1, "fsync %s", path);
    finish_file(path, fd);
}

/* Reads to the end of the file; the caller compares the total with what it wrote. */
static void read_file(const char *path, bool every_byte)
{
    int fd = open_file(path, O_RDONLY);
    for (uint64_t offset = 0; offset < file_bytes; offset += BLOCK) {
        if (offset > 0 && out_of_time())
            break;
        size_t wanted = next_block(offset, file_bytes), length = 0;
        while (length < wanted) {
            ssize_t n = read(fd, (char *)buffer + length, wanted - length);
            if (n < 0)
                err(1, "read %s", path);
            if (n == 0)
                break;
            length += n;
        }
        check(path, offset, length, every_byte);
        tally->bytes += length;
        if (length < wanted)
            break;
    }
    finish_file(path, fd);
}

/* Copies a mapped file out from start to end, as a loader of model weights does. */
static void op_mmap(const char *path)
{
    struct stat st;
    int fd = open_file(path, O_RDONLY);
    if (fstat(fd, &st) < 0)
        err(1, "fstat %s", path);
    uint64_t size = st.st_size;
    char *map = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (map == MAP_FAILED)
        err(1, "mmap %s", path);
    for (uint64_t offset = 0; offset < size && !out_of_time(); offset += BLOCK) {
        size_t length = next_block(offset, size);
        memcpy(buffer, map + offset, length);
        check(path, offset, length, false);
        tally->bytes += length;
    }
    munmap(map, size);
    finish_file(path, fd);
}

/* Reads every PROCESSES-th record of a file that the other processes read too. */
static void op_records(const char *path)
{
    int fd = open_file(path, O_RDONLY);
    uint64_t key = path_key(path);
    for (uint64_t offset = rank * RECORD; offset + RECORD <= file_bytes && !out_of_time();
         offset += processes * RECORD) {
        ssize_t n = pread(fd, buffer, RECORD, offset);
        if (n < 0)
            err(1, "read %s", path);
        bool good = n == RECORD;
        for (size_t at = -offset % PAGE; at < RECORD; at += PAGE)
            good &= buffer[at / WORD] == key + offset + at;
        if (!good)
            errx(1, "WRONG DATA in %s, in the record at byte %ju", path, (uintmax_t)offset);
        tally->bytes += RECORD;
    }
    finish_file(path, fd);
}

/* Reads a small file into `buffer`, unless it is missing or short. */
static bool read_if_whole(const char *path)
{
    int fd = open(path, O_RDONLY);
    if (fd < 0 && errno == ENOENT)
        return false;
    ssize_t n = fd < 0 ? -1 : read(fd, buffer, file_bytes);
    if (n < 0 || close(fd) < 0)
        err(1, "read %s", path);
    return n == (ssize_t)file_bytes;
}

/* Processes work in pairs, whose paths name one folder on two mounts. Each writes a small
 * file, and then reads through its own mount the file that its partner has just closed. */
static void op_exchange(const char *path)
{
    write_file(path, false);
    sem_post(&tally->closed);

    struct timespec limit = {deadline, (deadline - (time_t)deadline) * 1e9};
    if (sem_clockwait(&tallies[rank ^ 1].closed, CLOCK_MONOTONIC, &limit) < 0) {
        tally->capped = true;
        return;
    }
    char other[PATH_MAX];
    snprintf(other, sizeof other, "%.*s%s", (int)(basename(path) - path), path,
             basename(paths[line_number ^ 1]));
    double first_look = now();
    if (!read_if_whole(other)) {
        tally->stale++;
        while (usleep(1000), !read_if_whole(other))
            if (now() > first_look + STALE_SECONDS)
                errx(1, "%s is not whole %d s after its close", other, STALE_SECONDS);
    }
    check(other, 0, file_bytes, true);
}

static int visit(const char *path, const struct stat *st, int type, struct FTW *where)
{
    (void)where;
    if (type == FTW_NS || type == FTW_DNR)
        errx(1, "cannot examine %s", path);
    if (type == FTW_F) {
        tally->files++;
        tally->bytes += st->st_size;
    }
    return out_of_time();
}

/* Lists a tree and calls lstat on every entry, as `ls -lR` does. */
static void op_walk(const char *path)
{
    if (nftw(path, visit, 16, FTW_PHYS) < 0)
        err(1, "walk %s", path);
}

static void op_unlink(const char *path)
{
    if (unlink(path) < 0)
        err(1, "unlink %s", path);
    tally->files++;
}

static void op_write(const char *path) { write_file(path, false); }
static void op_write_fsync(const char *path) { write_file(path, true); }
static void op_read(const char *path) { read_file(path, false); }
static void op_verify(const char *path) { read_file(path, true); }

typedef void operation(const char *path);

static operation *find_operation(const char *name)
{
    static const struct {
        const char *name;
        operation *run;
    } all[] = {
        {"write", op_write}, {"write-fsync", op_write_fsync}, {"read", op_read},
        {"verify", op_verify}, {"mmap", op_mmap}, {"walk", op_walk}, {"unlink", op_unlink},
        {"records", op_records}, {"exchange", op_exchange},
    };
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (strcmp(name, all[i].name) == 0)
            return all[i].run;
    errx(2, "unknown operation %s", name);
}

/* ---- Driver ---- */

/* Fills `paths`, and returns how many there are. */
static size_t read_paths(void)
{
    char *line = NULL;
    size_t capacity = 0, count = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        line[strcspn(line, "\n")] = '\0';
        paths = reallocarray(paths, count + 1, sizeof *paths);
        if (!paths || !(paths[count++] = strdup(line)))
            err(1, "reading paths");
    }
    free(line);
    return count;
}

int main(int argc, char **argv)
{
    if (argc != 5 || atoi(argv[2]) < 1)
        errx(2, "arguments: OPERATION PROCESSES FILE_BYTES CAP_SECONDS");
    setvbuf(stderr, NULL, _IOLBF, 0); /* keeps the processes' error lines apart */
    operation *run = find_operation(argv[1]);
    processes = atoi(argv[2]);
    file_bytes = strtoull(argv[3], NULL, 10);
    size_t count = read_paths();
    if (run == op_exchange && (processes % 2 || count % 2 || file_bytes > BLOCK))
        errx(2, "exchange needs pairs of processes, pairs of paths, and small files");

    for (size_t i = 0; i < BLOCK / WORD; i++) /* never seeded, so the same in every run */
        pattern[i] = random() * 0x9e3779b97f4a7c15;
    tallies = mmap(NULL, processes * sizeof *tallies, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (tallies == MAP_FAILED)
        err(1, "mmap");
    for (size_t p = 0; p < processes; p++)
        sem_init(&tallies[p].closed, true, 0);

    double start = now();
    deadline = start + atof(argv[4]);
    for (size_t p = 0; p < processes; p++) {
        pid_t child = fork();
        if (child < 0)
            err(1, "fork");
        if (child == 0) {
            rank = p;
            tally = &tallies[p];
            for (line_number = p; line_number < count && !out_of_time(); line_number += processes)
                run(paths[line_number]);
            _exit(0);
        }
    }
    bool failed = false;
    for (int status; wait(&status) > 0;)
        failed |= status != 0;
    double seconds = now() - start;
    if (failed)
        errx(1, "%s failed", argv[1]);

    uint64_t bytes = 0, stale = 0;
    bool capped = false;
    printf("{\"seconds\": %.6f, \"files_per_process\": [", seconds);
    for (size_t p = 0; p < processes; p++) {
        printf("%s%ju", p ? ", " : "", (uintmax_t)tallies[p].files);
        bytes += tallies[p].bytes;
        stale += tallies[p].stale;
        capped |= tallies[p].capped;
    }
    printf("], \"bytes\": %ju, \"stale\": %ju, \"capped\": %s}\n", (uintmax_t)bytes,
           (uintmax_t)stale, capped ? "true" : "false");
    return 0;
}
