/* Preloaded, it gives a sandbox pod what a network namespace would: "every address" is the pod's own, on loopback. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>

int bind(int socket, const struct sockaddr *address, socklen_t size) {
    int (*next)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    if (address->sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&((struct sockaddr_in6 *)address)->sin6_addr)) {
        errno = EADDRNOTAVAIL;
        return -1;
    }
    if (address->sa_family == AF_INET && ((struct sockaddr_in *)address)->sin_addr.s_addr == INADDR_ANY) {
        struct sockaddr_in own = *(struct sockaddr_in *)address;
        own.sin_addr.s_addr = inet_addr(getenv("OWN_IP"));
        return next(socket, (struct sockaddr *)&own, sizeof own);
    }
    return next(socket, address, size);
}
