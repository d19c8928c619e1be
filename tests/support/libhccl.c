/* A stand-in for CANN's libhccl.so, with the real signatures. Ranks meet and add through files in FAKE_CANN_SHARED. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fake_cann.h"

enum { ROOT_BYTES = 4108, MAX_LAYERS = 8, INT32 = 2, FP16 = 3, CLOS = 0, CUSTOM = 5 };

static struct comm { uint32_t rank, size, layer_count, layers[MAX_LAYERS], sizes[MAX_LAYERS]; int kinds[MAX_LAYERS]; } own;
static struct { int32_t *send, *receive; uint64_t count; } queued;

static const char *path_of(const char *kind, uint32_t rank) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s-%u", getenv("FAKE_CANN_SHARED"), kind, rank);
    return path;
}

static void publish(const char *kind, uint32_t rank, const void *bytes, size_t size) {
    char *draft = strdup(path_of("draft", rank));
    FILE *file = fopen(draft, "w");
    fwrite(bytes, 1, size, file);
    fclose(file);
    rename(draft, path_of(kind, rank));
    free(draft);
}

static int collect(const char *kind, uint32_t rank, void *bytes, size_t size, long *milliseconds) {
    FILE *file;
    while (!(file = fopen(path_of(kind, rank), "r"))) {
        if ((*milliseconds -= 5) < 0) return 0;
        usleep(5000);
    }
    size_t found = fread(bytes, 1, size, file);
    fclose(file);
    return found == size;
}

/* All ranks must come, with the same bytes. */
static int join(const char *bytes, size_t size, void **comm) {
    if (fake_device < 0 || fake_comms || own.rank >= own.size) return HCCL_PARA;
    if (own.rank != fake_setting("A5_FIRST_RANK", own.rank - fake_device) + fake_device) return HCCL_PARA;
    uint64_t sum = own.size, theirs;
    for (size_t i = 0; i < size; i++) sum = sum * 131 + bytes[i];
    publish("joined", own.rank, &sum, sizeof sum);
    long patience = 140000;
    for (uint32_t rank = 0; rank < own.size; rank++) {
        if (!collect("joined", rank, &theirs, sizeof theirs, &patience)) return HCCL_TIMEOUT;
        if (theirs != sum) return HCCL_PARA;
    }
    fake_comms++;
    *comm = &own;
    return 0;
}

/* Enough JSON for tables whose keys come in the usual order: what follows the next `key`, or null. */
static const char *after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), ": \n") : NULL;
}

static void read_levels(const char *table, const char *entry) {
    const char *end = after(entry, "\"rank_id\""), *level = entry;
    while ((level = after(level, "\"net_layer\"")) && (!end || level < end) && own.layer_count < MAX_LAYERS) {
        uint32_t i = own.layer_count++;
        const char *instance = after(level, "\"net_instance_id\"");
        size_t length = strcspn(instance + 1, "\"") + 2;
        own.layers[i] = atoi(level);
        own.kinds[i] = strncmp(after(level, "\"net_type\""), "\"CLOS\"", 6) ? CUSTOM : CLOS;
        for (const char *other = table; (other = after(other, "\"net_layer\""));)
            own.sizes[i] += atoi(other) == atoi(level) && !strncmp(after(other, "\"net_instance_id\""), instance, length);
    }
}

int HcclCommInitClusterInfo(const char *path, uint32_t rank, void **comm) {
    ENTER;
    char *table = NULL;
    size_t capacity;
    FILE *file = fopen(path, "r");
    if (!file || getdelim(&table, &capacity, 0, file) < 0) return HCCL_OPEN_FILE;
    fclose(file);
    own.rank = rank;
    for (const char *entry = table; (entry = after(entry, "\"rank_id\"")); own.size++)
        if ((uint32_t)atoi(entry) == rank) read_levels(table, entry);
    return own.layer_count ? join(table, strlen(table), comm) : HCCL_PARA;
}

int HcclGetRootInfo(void *root) {
    ENTER;
    if (fake_device < 0) return HCCL_PARA;
    srand(getpid());
    for (int i = 0; i < ROOT_BYTES; i++) ((char *)root)[i] = i % 7 ? rand() : 0;
    publish("root", 0, root, ROOT_BYTES);
    return 0;
}

int HcclCommInitRootInfo(uint32_t size, const void *root, uint32_t rank, void **comm) {
    ENTER;
    char made[ROOT_BYTES];
    if (!collect("root", 0, made, ROOT_BYTES, &(long){0}) || memcmp(made, root, ROOT_BYTES)) return HCCL_PARA;
    own = (struct comm){.rank = rank, .size = size};
    return join(root, ROOT_BYTES, comm);
}

#define WRONG fake_faulty("FAKE_CANN_WRONG", __func__)
#define ENTER_WITH(comm) ENTER; if (comm != &own || !fake_comms) return HCCL_PARA

int HcclGetRankSize(void *comm, uint32_t *size) { ENTER_WITH(comm); *size = own.size + WRONG; return 0; }
int HcclGetRankId(void *comm, uint32_t *rank) { ENTER_WITH(comm); *rank = own.rank + WRONG; return 0; }

static int add(int32_t milliseconds) {
    size_t size = queued.count * sizeof(int32_t);
    int32_t *theirs = malloc(size);
    long patience = milliseconds < 0 ? INT32_MAX : milliseconds;
    publish("data", own.rank, queued.send, size);
    memset(queued.receive, 0, size);
    for (uint32_t rank = 0; rank < own.size; rank++) {
        if (!collect("data", rank, theirs, size, &patience)) return ACL_STREAM_TIMEOUT;
        for (uint64_t i = 0; i < queued.count; i++) queued.receive[i] += theirs[i];
    }
    queued.receive[queued.count - 1] += fake_faulty("FAKE_CANN_WRONG", "HcclAllReduce");
    free(theirs);
    return 0;
}

int HcclAllReduce(void *send, void *receive, uint64_t count, int type, int op, void *comm, void *stream) {
    ENTER_WITH(comm);
    queued.send = fake_on_device(send, count * sizeof(int32_t));
    queued.receive = fake_on_device(receive, count * sizeof(int32_t));
    queued.count = count;
    if (!queued.send || !queued.receive || !count || type != INT32 || op || !stream) return HCCL_PARA;
    ((struct stream *)stream)->work = add;
    return 0;
}

int HcclCommDestroy(void *comm) {
    ENTER_WITH(comm);
    fake_comms--;
    return fake_streams ? HCCL_PARA : 0;
}

#ifndef WITHOUT_OPTIONAL
int HcclRankGraphGetLayers(void *comm, uint32_t **layers, uint32_t *count) {
    ENTER_WITH(comm);
    *layers = own.layers;
    *count = own.layer_count - WRONG;
    return 0;
}

static int index_of(uint32_t layer) {
    for (uint32_t i = 0; i < own.layer_count; i++)
        if (own.layers[i] == layer) return i;
    return -1;
}

int HcclRankGraphGetTopoTypeByLayer(void *comm, uint32_t layer, int *kind) {
    ENTER_WITH(comm);
    if (index_of(layer) < 0) return HCCL_PARA;
    *kind = own.kinds[index_of(layer)] + WRONG;
    return 0;
}

int HcclRankGraphGetRankSizeByLayer(void *comm, uint32_t layer, uint32_t *size) {
    ENTER_WITH(comm);
    if (index_of(layer) < 0) return HCCL_PARA;
    *size = own.sizes[index_of(layer)] + WRONG;
    return 0;
}

static struct { int has_algorithm, has_engine; } op;
#define ACCEPT(right) ENTER; return args == &op && (right) ? 0 : HCCL_PARA

int HcclKfcAllocOpArgs(void **args) { ENTER; *args = &op; return 0; }
int HcclKfcOpArgsSetSrcDataType(void *args, uint8_t type) { ACCEPT(type == FP16); }
int HcclKfcOpArgsSetDstDataType(void *args, uint8_t type) { ACCEPT(type == FP16); }
int HcclKfcOpArgsSetReduceType(void *args, uint32_t reduce) { ACCEPT(reduce <= 3); }
int HcclKfcOpArgsSetCount(void *args, uint64_t count) { ACCEPT(count <= 0x7FFFFFFFF); }
int HcclKfcOpArgsSetAlgConfig(void *args, char *text) { ACCEPT(op.has_algorithm = strlen(text) < 128); }
int HcclKfcOpArgsSetCommEngine(void *args, uint8_t engine) { ACCEPT(op.has_engine = engine == 2 || engine == 4); }
int HcclKfcFreeOpArgs(void *args) { ACCEPT(1); }

int HcclCreateOpResCtx(void *comm, uint8_t type, void *args, void **context) {
    ENTER_WITH(comm);
    if (type != 2 || args != &op || !op.has_algorithm || !op.has_engine) return HCCL_PARA;
    *context = &op;
    if (fake_setting("FAKE_CANN_MC2", 0)) return 0;
    puts("[ERROR] HCCL(1,python3):2026-08-01-10:00:00.123.456 [op_base_mc2.cc:1] [1]errNo[0x0000000005000005]");
    return HCCL_NOT_SUPPORT;
}
#endif
