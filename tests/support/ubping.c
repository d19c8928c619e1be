/* A stand-in for the ping mesh of the Ascend driver's libdcmi.so, with the real signatures and struct layouts.
 *
 * UBPING_STAND_IN names a directory. task-<device> there is a running task, so deleting it is a chip reset.
 * The file "script" is read again on every call:
 *   dead EID | rounds N | fail FUNCTION DEVICE CODE | hang FUNCTION DEVICE | ignore FUNCTION DEVICE
 */
#include <arpa/inet.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAD_ARGUMENT = -8001, NOT_READY = -8012, IGNORED = 1, MAX_PAIRS = 48 };

struct pair { char source[48], destination[48]; };
struct params { struct pair pairs[MAX_PAIRS]; int count, size, packets, gap, interval; unsigned reserved[4]; };
struct result { struct pair pair; int64_t max, min, average, p95; unsigned answered, lost; int rounds; };
struct info { int count; struct result results[MAX_PAIRS]; };

_Static_assert(sizeof(struct params) == 4644 && offsetof(struct params, interval) == 4624, "params");
_Static_assert(sizeof(struct result) == 144 && offsetof(struct result, answered) == 128, "result");
_Static_assert(sizeof(struct info) == 6920 && offsetof(struct info, results) == 8, "info");

static int initialised, rounds;
static char dead[48], task[512];

static int enter(const char *function, int dev) {
    char line[256], word[64];
    int code = initialised ? 0 : NOT_READY, at, wanted;
    snprintf(task, sizeof task, "%s/script", getenv("UBPING_STAND_IN"));
    FILE *file = fopen(task, "r");
    dead[0] = 0, rounds = 10;
    while (fgets(line, sizeof line, file)) {
        int ours = sscanf(line, "%*s %63s %d %d", word, &at, &wanted) >= 2 && !strcmp(word, function) && at == dev;
        if (ours && line[0] == 'h') for (;;) pause();
        if (ours) code = line[0] == 'f' ? wanted : IGNORED;
        sscanf(line, "dead %47s", dead), sscanf(line, "rounds %d", &rounds);
    }
    fclose(file);
    snprintf(task, sizeof task, "%s/task-%d", getenv("UBPING_STAND_IN"), dev);
    return code;
}

#define ENTER(dev) do { int code = enter(__func__, dev); if (code) return code == IGNORED ? 0 : code; } while (0)

int dcmiv2_init(void) { initialised = 1; return 0; }

int dcmiv2_start_ubping_mesh(int dev, const struct params *p) {
    ENTER(dev);
    struct in6_addr eid;
    if (p->count < 1 || p->count > MAX_PAIRS || p->size < 0 || p->size > 4046 || p->packets < 1 || p->packets > 1000 ||
        p->gap < 0 || p->gap > 1000 || p->interval < 1 || p->interval > 60) return BAD_ARGUMENT;
    for (int i = 0; i < p->count; i++)
        if (!inet_pton(AF_INET6, p->pairs[i].source, &eid) || !inet_pton(AF_INET6, p->pairs[i].destination, &eid))
            return BAD_ARGUMENT;
    FILE *file = fopen(task, "wx"); /* A second start does nothing, and the library does not say so. */
    if (file) fwrite(p, sizeof *p, 1, file), fclose(file);
    return 0;
}

int dcmiv2_stop_ubping_mesh(int dev) { ENTER(dev); unlink(task); return 0; }

int dcmiv2_get_ubping_mesh_state(int dev, unsigned *state) { ENTER(dev); *state = !access(task, F_OK); return 0; }

int dcmiv2_get_ubping_mesh_info(int dev, struct info *info) {
    ENTER(dev);
    struct params p;
    FILE *file = fopen(task, "r");
    info->count = file && fread(&p, sizeof p, 1, file) ? p.count : 0;
    if (file) fclose(file);
    for (int i = 0; i < info->count; i++) {
        struct result *r = &info->results[info->count - 1 - i]; /* No order is promised, and no spelling. */
        unsigned sent = rounds * p.packets;
        struct in6_addr eid;
        *r = strcmp(p.pairs[i].destination, dead) ? (struct result){p.pairs[i], 300, 270, 286, 295, sent, 0, rounds}
                                                  : (struct result){p.pairs[i], -1, -1, -1, -1, 0, sent, rounds};
        inet_pton(AF_INET6, r->pair.source, &eid);
        inet_ntop(AF_INET6, &eid, r->pair.source, sizeof r->pair.source);
    }
    return 0;
}
