# Usage: examine.sh PROGRAMS GPUS ARCHITECTURE python SOURCE QUESTION
#        examine.sh PROGRAMS GPUS ARCHITECTURE llamacpp [COMMAND...]
#
# Runs in a rank's world, which may have no Python. Each answer is one tagged line.
programs=$1 gpus=$2 architecture=$3 kind=$4
shift 4
say() { printf '\norchestrate-check:%s %s\n' "$1" "${2//$'\n'/ }"; }
say started

if [[ $gpus ]] && command -v nvidia-smi >/dev/null && ! said=$(nvidia-smi -L 2>&1); then
    say no-gpu "$said"
fi
for program in $programs; do
    command -v "$program" >/dev/null || { say missing "$program" && exit; }
done

if [[ $kind == python ]]; then
    # The engine's interpreter may not be the first on the PATH.
    read -r first_line <"$(command -v "${programs%% *}")"
    [[ $first_line == '#!'*python* ]] && python=${first_line:2} || python=python3
    exec $python -c "$@"
fi

if (($#)); then
    # Flags are read from the left, so the version is printed only if all of them were accepted.
    if said=$("$@" --version 2>&1); then say flags; else say failed "$said"; fi
fi
if [[ $architecture ]] && file=$(mktemp); then
    # A GGUF with no tensors and one key, its architecture: loading it fails at once, and the error tells which way.
    length=$(printf '\\x%02x' "${#architecture}")
    printf 'GGUF\3\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0\24\0\0\0\0\0\0\0general.architecture\10\0\0\0%b\0\0\0\0\0\0\0%s' \
        "$length" "$architecture" >"$file"
    printf '\0%.0s' {1..32} >>"$file"
    said=$(CUDA_VISIBLE_DEVICES='' "$1" --model "$file" --host 127.0.0.1 --port 0 2>&1)
    [[ $said =~ unknown\ model\ architecture:\ [^$'\n']* ]] && say raised "${BASH_REMATCH[0]}" || say model
    rm -f "$file"
fi
say finished
