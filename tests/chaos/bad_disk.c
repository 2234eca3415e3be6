/* A shared file system that fails or stalls, for LD_PRELOAD. bad_disk.py builds and controls it.
 *
 * It affects the calls on $BAD_DISK and on everything below that folder:
 *
 *   while $BAD_DISK.stalls exists, they block, as on a hard NFS mount. SIGKILL still works.
 *   while $BAD_DISK.fails exists, they fail with EIO.
 *
 * Each affected call adds a byte to that file, so a test can tell that the fault was met.
 * Of the calls on an open file, only fsync is affected.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

/* If the fault is on, count this call and wait for `blocks`. Return whether the fault was on. */
static bool meet(const char *folder, const char *fault, bool blocks) {
    char flag[PATH_MAX];
    snprintf(flag, sizeof flag, "%s.%s", folder, fault);
    int file = REAL(open)(flag, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0)
        return false;
    (void)!write(file, ".", 1);
    close(file);
    while (blocks && access(flag, F_OK) == 0)
        usleep(50000);
    return true;
}

/* Return whether a call on this absolute path must fail, with errno set. */
static bool fails(const char *path) {
    const char *folder = getenv("BAD_DISK");
    if (!folder || !path)
        return false;
    size_t length = strlen(folder);
    if (strncmp(path, folder, length) != 0 || (path[length] != '/' && path[length] != '\0'))
        return false;
    meet(folder, "stalls", true);
    if (!meet(folder, "fails", false))
        return false;
    errno = EIO;
    return true;
}

static bool fails_on_descriptor(int file) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && fails(path);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    bool has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails(path) ? -1 : REAL(open64)(path, flags, mode);
}

int stat64(const char *path, struct stat64 *result) {
    return fails(path) ? -1 : REAL(stat64)(path, result);
}

int lstat64(const char *path, struct stat64 *result) {
    return fails(path) ? -1 : REAL(lstat64)(path, result);
}

DIR *opendir(const char *path) { return fails(path) ? NULL : REAL(opendir)(path); }

int mkdir(const char *path, mode_t mode) { return fails(path) ? -1 : REAL(mkdir)(path, mode); }

int rename(const char *from, const char *to) { return fails(from) ? -1 : REAL(rename)(from, to); }

int unlink(const char *path) { return fails(path) ? -1 : REAL(unlink)(path); }

int rmdir(const char *path) { return fails(path) ? -1 : REAL(rmdir)(path); }

int fsync(int file) { return fails_on_descriptor(file) ? -1 : REAL(fsync)(file); }
