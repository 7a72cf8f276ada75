# Usage: guard.sh PID BELOW_KIB HORIZON_MS MEMINFO PRESSURE STALL_BELOW_KIB
#
# Kills the engine just before unified memory runs out, because the kernel would freeze the host rather than do it.
# A low level is no reason: stable deployments sit at 1.5 GiB. Below the limit it takes a fall that goes on, or a stall.
# Hosts have frozen with 7 GiB available, so a stall counts above the limit too. There it must be nearly total, because a
# healthy load stalls for a while when it makes the kernel give up page cache.
# Only builtins run in the loop, since a host in that state may be unable to start a program.
engine=$1 below=$2 horizon_ms=$3 meminfo=$4 pressure=$5 stall_below=$6
step_ms=100 stalled_percent=40 frozen_percent=80
exec {pause}<> <(:)
previous=0 falls=0 fall_began=0 flat=0

fire() {
    echo "orchestrate: memory guard: stopping the engine with $((available / 1024)) MiB available, $1" >&2
    kill -KILL "$engine"
    exit
}

while kill -0 "$engine" 2>/dev/null; do
    available=
    while read -r name size _; do
        [[ $name == MemAvailable: ]] && available=$size && break
    done <"$meminfo"
    if [[ -n $available ]]; then
        if ((available < previous)); then
            ((falls++ == 0)) && fall_began=$previous steps=0
            flat=0
        elif ((available > previous || ++flat > 2)); then
            falls=0
        fi
        ((steps++))
        if ((available < below)); then
            # The last step must bear out the average, or a big allocation that has settled would count as a fall.
            rate=$(((fall_began - available) / steps)) last=$((previous - available))
            ((last < rate)) && rate=$last
            # Jitter has runs of three too, but they do not take a fifth of what was left.
            if ((falls >= 3 && available * 5 < fall_began * 4 && rate * horizon_ms > available * step_ms)); then
                fire "falling by $((rate * 1000 / step_ms / 1024)) MiB/s"
            fi
        fi
        if ((available < below || available < stall_below)) && [[ -r $pressure ]] &&
            { read -r _ && read -r _ stalls _; } <"$pressure" 2>/dev/null; then
            stalls=${stalls#avg10=} limit=$((available < below ? stalled_percent : frozen_percent))
            ((${stalls%.*} >= limit)) && fire "and every task stalled ${stalls%.*}% of the time"
        fi
        previous=$available
    fi
    read -r -t 0.1 -u "$pause"
done
