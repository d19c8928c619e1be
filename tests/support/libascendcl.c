/* A stand-in for CANN's libascendcl.so, with the real signatures. It refuses calls out of order. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "fake_cann.h"

enum { MAX_BUFFERS = 8, MAX_TASKS = 64, TO_DEVICE = 1, TO_HOST = 2, WITHIN_DEVICE = 3, TIME_LINE = 8, ALIGNMENT = 64 };
static const double MEMORY_BYTES_PER_SECOND = 1400e9;

int fake_device = -1, fake_streams, fake_comms;
struct faults fake_faults = {.slow_memory = 1, .slow_npu = 1, .slow_link = 1};
static int initialised, buffer_count, event_count;
static const char *message;
static uint64_t npu_seed;
static double npu_clock;
/* Callers get an address that they cannot read or write, as device memory is not theirs. */
static struct buffer { char *address, *bytes; size_t size; } buffers[MAX_BUFFERS];
struct stream { struct task tasks[MAX_TASKS]; int count; };
struct event { int timed, reached; double time; };

long fake_setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

int fake_faulty(const char *fault, const char *function) {
    const char *chosen = getenv(fault);
    return chosen && !strcmp(chosen, function) && fake_setting("FAKE_CANN_DEVICE", fake_device) == fake_device;
}

static const char *shared(const char *name, int number) {
    static char path[4096];
    int length = snprintf(path, sizeof path, "%s/%s", getenv("FAKE_CANN_SHARED"), name);
    if (number) snprintf(path + length, sizeof path - length, "-%d", number);
    return path;
}

uint64_t fake_hash(uint64_t seed, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) seed = (seed ^ seed >> 29 ^ ((const uint8_t *)bytes)[i]) * 0x9E3779B97F4A7C15 + 1;
    return seed;
}

double fake_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

void fake_load_faults(const char *node, int npu) {
    char kind[32], name[256];
    int chosen;
    double factor;
    npu_seed = fake_hash(npu, node, strlen(node));
    FILE *file = fopen(shared("faults", 0), "r");
    while (file && fscanf(file, "%31s %255s %d %lf", kind, name, &chosen, &factor) == 4) {
        if (strcmp(name, node) || (chosen >= 0 && chosen != npu)) continue;
#define TAKE(fault) if (!strcmp(kind, #fault)) fake_faults.fault = factor
        TAKE(slow_memory); TAKE(slow_npu); TAKE(slow_link); TAKE(wrong_memory); TAKE(wrong_sums); TAKE(wrong_link);
        TAKE(garbage); TAKE(zeros); TAKE(stale); TAKE(crash); TAKE(hang);
    }
    if (file) fclose(file);
}

void fake_crash(void) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    raise(SIGSEGV);
}

/* The seed moves the speed by up to 1%. The first calls are slow, and later ones stall now and then. */
void fake_spend(double bytes, double bytes_per_second, uint64_t seed, long earlier_calls) {
    double noise = 0.99 + (seed >> 40) % 2001 / 1e5, delay = earlier_calls < 4 || earlier_calls % 41 == 22 ? 20 : 1;
    npu_clock += delay * bytes / (bytes_per_second * noise);
}

int fake_enter(const char *function) {
    static int calls = -1;
    if (calls < 0) calls = open(shared("calls", getpid()), O_WRONLY | O_CREAT | O_APPEND, 0666);
    dprintf(calls, "%s\n", function);
    while (fake_faulty("FAKE_CANN_HANG", function)) pause();
    if (fake_faulty("FAKE_CANN_CRASH", function)) fake_crash();
    if (!fake_faulty("FAKE_CANN_FAIL", function)) return 0;
    message = getenv("FAKE_CANN_MESSAGE");
    if (getenv("FAKE_CANN_PRINT")) puts(getenv("FAKE_CANN_PRINT"));
    return fake_setting("FAKE_CANN_CODE", 4);
}

void *fake_on_device(const void *pointer, size_t bytes) {
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++) {
        size_t offset = (uintptr_t)pointer - (uintptr_t)buffer->address;
        if (offset < buffer->size && bytes <= buffer->size - offset) return offset % ALIGNMENT ? NULL : buffer->bytes + offset;
    }
    return NULL;
}

int fake_enqueue(void *stream, struct task task) {
    struct stream *own = stream;
    if (!own || own->count == MAX_TASKS) return ACL_BAD_ARGUMENT;
    own->tasks[own->count++] = task;
    return 0;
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
    *pointer = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    buffers[buffer_count++] = (struct buffer){*pointer, calloc(1, size), size};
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

static int copy(struct task *task, double deadline) {
    static long calls;
    if (!fake_faults.stale || calls < 9) memcpy(task->to, task->from, task->size);
    /* Only one of the copies is wrong, and not the last of a sample. */
    if (fake_faults.wrong_memory && calls == 12) ((char *)task->to)[task->size - 1] ^= 0x40;
    fake_spend(2.0 * task->size, MEMORY_BYTES_PER_SECOND * fake_faults.slow_memory, npu_seed, calls++);
    return 0;
}

int aclrtMemcpyAsync(void *to, size_t capacity, const void *from, size_t size, int kind, void *stream) {
    ENTER;
    struct task task = {copy, NULL, fake_on_device(from, size), fake_on_device(to, capacity), size};
    return !task.from || !task.to || size > capacity || kind != WITHIN_DEVICE ? ACL_BAD_ARGUMENT : fake_enqueue(stream, task);
}

int aclrtCreateEventExWithFlag(void **event, uint32_t flag) {
    ENTER;
    if (fake_device < 0) return ACL_NO_DEVICE;
    struct event *own = *event = calloc(1, sizeof(struct event));
    own->timed = flag & TIME_LINE;
    event_count++;
    return 0;
}

static int reach(struct task *task, double deadline) {
    struct event *event = task->subject;
    event->reached = 1;
    event->time = npu_clock;
    return 0;
}

int aclrtRecordEvent(void *event, void *stream) {
    ENTER;
    if (!event) return ACL_BAD_ARGUMENT;
    ((struct event *)event)->reached = 0;
    return fake_enqueue(stream, (struct task){reach, event});
}

int aclrtEventElapsedTime(float *milliseconds, void *start_event, void *end_event) {
    ENTER;
    struct event *start = start_event, *end = end_event;
    if (!start->timed || !end->timed || !start->reached || !end->reached || end->time < start->time) return ACL_NO_TIMESTAMP;
    *milliseconds = 1000 * (end->time - start->time);
    usleep(20000); /* A caller that measures for a set time must not spend it all on the host's CPU. */
    return 0;
}

int aclrtDestroyEvent(void *event) {
    ENTER;
    free(event);
    event_count--;
    return 0;
}

int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t milliseconds) {
    ENTER;
    struct stream *own = stream;
    double deadline = fake_now() + (milliseconds < 0 ? INT32_MAX : milliseconds / 1e3);
    int result = 0;
    for (int i = 0; i < own->count && !result; i++) result = own->tasks[i].run(&own->tasks[i], deadline);
    own->count = 0;
    return result;
}

int aclrtFree(void *pointer) {
    ENTER;
    for (struct buffer *buffer = buffers; pointer && buffer < buffers + MAX_BUFFERS; buffer++) {
        if (buffer->address != pointer) continue;
        free(buffer->bytes);
        *buffer = (struct buffer){0};
        return 0;
    }
    return ACL_BAD_ARGUMENT;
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
    if (device != fake_device || fake_comms || event_count) return ACL_BAD_ARGUMENT;
    initialised = 2;
    return 0;
}

int aclFinalize(void) {
    ENTER;
    return initialised == (fake_device < 0 ? 1 : 2) ? 0 : ACL_BAD_ARGUMENT;
}
