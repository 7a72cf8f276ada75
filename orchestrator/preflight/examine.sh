# Usage: examine.sh PROGRAMS PATHS GPUS ARCHITECTURE python SOURCE QUESTION
#        examine.sh PROGRAMS PATHS GPUS ARCHITECTURE bash SCRIPT [COMMAND...]
#
# Runs in a rank's world, which may have no Python. Each answer is one tagged line.
mapfile -t programs <<<"$1"
mapfile -t paths <<<"$2"
gpus=$3 architecture=$4 kind=$5
shift 5
say() { printf '\norchestrate-check:%s %s\n' "$1" "${2//$'\n'/ }"; }
say started

if [[ $gpus ]] && command -v nvidia-smi >/dev/null && ! said=$(nvidia-smi -L 2>&1); then
    say no-gpu "$said"
fi
for path in "${paths[@]}"; do
    [[ ! $path || -e ${path/#\~/$HOME} ]] || say no-path "$path"
done
for program in "${programs[@]}"; do
    command -v "$program" >/dev/null || { say missing "$program" && exit; }
done

if [[ $kind == python ]]; then
    # The engine's interpreter may not be the first on the PATH.
    read -r first_line <"$(command -v "${programs[0]}")"
    [[ $first_line == '#!'*python* ]] && python=${first_line:2} || python=python3
    exec $python -c "$@"
fi

script=$1
shift
eval "$script"
say finished
