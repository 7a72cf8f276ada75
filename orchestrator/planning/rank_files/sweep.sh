# Usage: sweep.sh PID FOLDER PATTERN
#
# Deletes the files into which an engine copies its API key, for as long as it runs: it may compile at any time. They
# are in a cache that outlives the rank, and only the rank's user may be able to delete them.
exec {pause}<> <(:)
shopt -s nullglob
while :; do
    copies=("$2"/$3)
    ((${#copies[@]})) && rm -f -- "${copies[@]}"
    kill -0 "$1" 2>/dev/null || exit
    read -r -t 0.5 -u "$pause"
done
