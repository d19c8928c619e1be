/* A stand-in for CANN's libascendcl.so, with the real signatures. It refuses calls out of order. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fake_cann.h"

enum { MAX_BUFFERS = 8, TO_DEVICE = 1, TO_HOST = 2 };

int fake_device = -1, fake_streams, fake_comms;
static int initialised, buffer_count;
static const char *message;
/* Callers get the address of an entry, not of its bytes, as device memory is not theirs to read. */
static struct buffer { void *bytes; size_t size; } buffers[MAX_BUFFERS];

long fake_setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

int fake_faulty(const char *fault, const char *function) {
    const char *chosen = getenv(fault);
    return chosen && !strcmp(chosen, function) && fake_setting("FAKE_CANN_DEVICE", fake_device) == fake_device;
}

int fake_enter(const char *function) {
    char path[4096];
    snprintf(path, sizeof path, "%s/calls-%d", getenv("FAKE_CANN_SHARED"), getpid());
    FILE *calls = fopen(path, "a");
    fprintf(calls, "%s\n", function);
    fclose(calls);
    while (fake_faulty("FAKE_CANN_HANG", function)) pause();
    if (fake_faulty("FAKE_CANN_CRASH", function)) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        raise(SIGSEGV);
    }
    if (!fake_faulty("FAKE_CANN_FAIL", function)) return 0;
    message = getenv("FAKE_CANN_MESSAGE");
    if (getenv("FAKE_CANN_PRINT")) puts(getenv("FAKE_CANN_PRINT"));
    return fake_setting("FAKE_CANN_CODE", 4);
}

void *fake_on_device(const void *pointer, size_t bytes) {
    for (int i = 0; i < MAX_BUFFERS; i++)
        if (pointer == &buffers[i] && bytes <= buffers[i].size) return buffers[i].bytes;
    return NULL;
}

const char *aclGetRecentErrMsg(void) {
    const char *recent = message;
    message = NULL;
    return recent;
}

int aclInit(const char *config) {
    initialised = 1;
    ENTER;
    return config ? ACL_BAD_ARGUMENT : 0;
}

int aclrtGetDeviceCount(uint32_t *count) {
    ENTER;
    const char *listed = getenv("ASCEND_VISIBLE_DEVICES");
    long found = 1;
    for (; listed && *listed; listed++) found += *listed == ',';
    *count = fake_setting("FAKE_CANN_DEVICES", found);
    return initialised ? 0 : ACL_BAD_ARGUMENT;
}

int aclrtSetDevice(int32_t device) {
    uint32_t count;
    fake_device = device;
    ENTER;
    return aclrtGetDeviceCount(&count) || device < 0 || (uint32_t)device >= count ? ACL_NO_DEVICE : 0;
}

const char *aclrtGetSocName(void) { return fake_enter(__func__) ? NULL : "Ascend950PR_9599"; }

int aclrtCreateStream(void **stream) {
    ENTER;
    if (fake_device < 0) return ACL_NO_DEVICE;
    *stream = calloc(1, sizeof(struct stream));
    fake_streams++;
    return 0;
}

int aclrtMalloc(void **pointer, size_t size, int policy) {
    ENTER;
    if (fake_device < 0 || !size || policy || buffer_count == MAX_BUFFERS) return ACL_BAD_ARGUMENT;
    buffers[buffer_count] = (struct buffer){calloc(1, size), size};
    *pointer = &buffers[buffer_count++];
    return 0;
}

int aclrtMemcpy(void *to, size_t capacity, const void *from, size_t size, int kind) {
    ENTER;
    if (kind == TO_DEVICE) to = fake_on_device(to, capacity);
    else from = kind == TO_HOST ? fake_on_device(from, size) : NULL;
    if (!to || !from || size > capacity) return ACL_BAD_ARGUMENT;
    memcpy(to, from, size);
    return 0;
}

int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t milliseconds) {
    ENTER;
    struct stream *own = stream;
    return own->work ? own->work(milliseconds) : 0;
}

int aclrtFree(void *pointer) {
    ENTER;
    if (!fake_on_device(pointer, 1)) return ACL_BAD_ARGUMENT;
    free(((struct buffer *)pointer)->bytes);
    *(struct buffer *)pointer = (struct buffer){0};
    return 0;
}

int aclrtDestroyStream(void *stream) {
    ENTER;
    for (int i = 0; i < MAX_BUFFERS; i++)
        if (buffers[i].bytes) return ACL_BAD_ARGUMENT;
    free(stream);
    fake_streams--;
    return 0;
}

int aclrtResetDevice(int32_t device) {
    ENTER;
    if (device != fake_device || fake_comms) return ACL_BAD_ARGUMENT;
    initialised = 2;
    return 0;
}

int aclFinalize(void) {
    ENTER;
    return initialised == (fake_device < 0 ? 1 : 2) ? 0 : ACL_BAD_ARGUMENT;
}
