# shellcheck shell=bash
# Emulated hosts: network namespaces, joined by virtual switches. Source this first in a script:
#
#   . tests/network/hosts.sh
#   add_hosts a b                 # a is 10.0.0.1 and b is 10.0.0.2, on eth0, by name too
#   on a CMD... &                 # $! is CMD's own process id, ready for kill
#   cut_off b; reconnect b
#
# It starts the script again inside namespaces of its own, with no way out to a real network, so
# nothing is left behind: no interface, no mount, no process. Status 77 means that it could not.
if [[ -z ${EMULATED_HOSTS-} ]]; then
    isolate=(unshare --net --uts --mount --pid --fork --kill-child --mount-proc)
    ((EUID == 0)) || isolate+=(--map-root-user)
    if ! "${isolate[@]}" true; then
        echo "skipped: making namespaces needs root, or unprivileged user namespaces" >&2
        exit 77
    fi
    EMULATED_HOSTS=/run/hosts exec "${isolate[@]}" bash "$0" "$@"
fi
set -euo pipefail
PATH=$(realpath "${BASH_SOURCE[0]%/*}/bin"):$PATH:/usr/sbin:/sbin
mount -t tmpfs tmpfs /run
mkdir "$EMULATED_HOSTS"
ip link set lo up

# add_host NAME: a host with only loopback. It has its own name, home directory and /etc/hosts.
add_host() {
    ip netns add "$1"
    ip -n "$1" link set lo up
    mkdir -p "$EMULATED_HOSTS/$1/home"
    printf '%s\n' '127.0.0.1 localhost' '::1 localhost' >"$EMULATED_HOSTS/$1/hosts"
}

# name_on HOST ADDRESS NAME: a line in HOST's /etc/hosts.
name_on() { echo "$2 $3" >>"$EMULATED_HOSTS/$1/hosts"; }

# plug HOST INTERFACE SWITCH ADDRESS/BITS...: the switch is made on first use. Its end of the
# cable is called HOST-INTERFACE, which must fit in 15 letters.
plug() {
    local host=$1 interface=$2 switch=$3 address
    ip link show "$switch" &>/dev/null || ip link add name "$switch" up type bridge
    ip link add name "$host-$interface" up master "$switch" type veth peer name "$interface" netns "$host"
    for address in "${@:4}"; do
        # shellcheck disable=SC2046
        ip -n "$host" address add "$address" dev "$interface" $([[ $address == *:* ]] && echo nodad)
    done
    ip -n "$host" link set "$interface" up
}

# add_hosts NAME...: hosts whose eth0 is 10.0.0.1, 10.0.0.2 and so on, on the switch "lan".
add_hosts() {
    local host other number=0
    for host in "$@"; do add_host "$host"; done
    for host in "$@"; do
        plug "$host" eth0 lan "10.0.0.$((++number))/24"
        for other in "$@"; do name_on "$other" "10.0.0.$number" "$host"; done
    done
}

# remove_hosts: every host and switch.
remove_hosts() {
    ip -brief link | sed -n '/^lo /!s/^\([^ @]*\).*/link delete \1/p' | ip -batch -
    ip -all netns delete
    rm -rf "${EMULATED_HOSTS:?}"/*
}

# move_to SWITCH HOST...: their eth0 then reaches only each other. Packets vanish, as in a partition.
move_to() {
    local host
    ip link show "$1" &>/dev/null || ip link add name "$1" up type bridge
    for host in "${@:2}"; do ip link set "$host-eth0" master "$1"; done
}

cut_off() { ip link set "$1-eth0" nomaster; }
reconnect() { move_to lan "$@"; }

# reject HOST ADDRESS: HOST's connections to ADDRESS are reset, and new ones refused, as by a
# firewall. Its own kernel answers in that address's place.
reject() {
    ip -n "$1" route add local "$2" dev lo
    reset_connections "$1"
}

reset_connections() { ip netns exec "$1" ss -HKt state established >/dev/null; }

# on_each "HOST..." [NAME=VALUE...] CMD...: a job of one rank on each, of which the first is 10.0.0.1.
on_each() {
    local rank members started=()
    read -ra members <<<"$1"
    for rank in "${!members[@]}"; do
        on "${members[rank]}" "RANK=$rank" "WORLD_SIZE=${#members[@]}" MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 \
            RALLIER_SECRET=emulated "${@:2}" &
        started+=($!)
    done
    for rank in "${started[@]}"; do wait "$rank" || return; done
}

jumbo_frames() { ip link set "$1-eth0" mtu 9000 && ip -n "$1" link set eth0 mtu 9000; }

# limit_rate HOST RATE: of what its eth0 sends, such as 1gbit.
limit_rate() { tc -n "$1" qdisc replace dev eth0 root tbf rate "$2" burst 512kb latency 20ms; }

# sent_bytes HOST [INTERFACE]
sent_bytes() { ip netns exec "$1" cat "/sys/class/net/${2:-eth0}/statistics/tx_bytes"; }
