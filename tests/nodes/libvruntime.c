/* A stand-in for vCANN-RT. It limits nothing, and opens the files that the real library opens, before main runs. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

static char quotas[512], failure[256];

const char *vcann_quotas(void) { return quotas; }
const char *vcann_failure(void) { return failure; }

static int check(int result, const char *step) {
    if (result < 0 && !*failure) snprintf(failure, sizeof failure, "%s: %s", step, strerror(errno));
    return result;
}

static const char *value(const char *key) { return strstr(quotas, key) + strlen(key); }

__attribute__((constructor)) static void start(void) {
    int config = check(open("/etc/enpu/vcann-rt/npu_info.config", O_RDONLY), "open the quotas");
    if (check(read(config, quotas, sizeof quotas - 1), "read the quotas") <= 0) return;
    check(open("/var/log/enpu/vcann-rt/stand-in.log", O_WRONLY | O_CREAT | O_APPEND, 0640), "open the log");

    int lock = check(open("/run/enpu/vcann-rt/memctl.lock", O_RDONLY | O_CREAT, 0), "open the lock");
    check(flock(lock, LOCK_EX), "take the lock");
    close(lock);

    /* Each slot writes two characters of the NPU's shared file, so that a test sees which containers have one file. */
    char name[64], mark[] = {*value("physical-npu-id="), *value("virtual-npu-id=")};
    sscanf(value("shm-id="), "%63s", name);
    int shared = check(shm_open(name, O_RDWR | O_CREAT, 0600), "open the shared file");
    check(pwrite(shared, mark, sizeof mark, (mark[1] - '0') * sizeof mark), "write the shared file");
}
