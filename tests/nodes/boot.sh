#!/bin/bash
# Process 1 of a node. Usage, in new namespaces: boot.sh ROOT "HIERARCHY..." "SETTING..."
set -euo pipefail
[ $$ = 1 ] || { echo "this must be the first process of its own namespaces" >&2; exit 1; }
root=$1 hierarchies=$2 settings=$3

mount --make-rprivate /
mount --bind "$root" "$root"
cd "$root"
hostname "$(basename "$root")"
mount -t tmpfs tmpfs run

# The node has none of the machine's devices, so its privileged containers have none either.
mount --bind dev dev
mount -o remount,bind,dev dev
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts

# Only the node's own network can be set. Kubelet insists on writing the other settings, and gets copies.
mount -t proc proc proc
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
for setting in $settings; do
    cat "proc/sys/$setting" > "run/${setting//\//.}"
    mount --bind "run/${setting//\//.}" "proc/sys/$setting"
done

mount -t sysfs sysfs sys
mount -o remount,bind,ro sys
mount -t tmpfs tmpfs sys/fs/cgroup
for hierarchy in $hierarchies; do
    directory=sys/fs/cgroup/${hierarchy#name=}
    mkdir "$directory"
    mount -t cgroup -o "${hierarchy/name=/none,name=}" cgroup "$directory"
done

pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
echo booted
exec tini -- sleep infinity
