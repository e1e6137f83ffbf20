# Usage: kill_ray_worker.sh FILE COMMAND...
# Starts Ray, runs COMMAND, and kills the Ray worker as soon as FILE exists.
# Run it only in new network and PID namespaces. They isolate Ray from the network, limit pkill to
# this script's processes, and terminate all of those processes on exit.
set -e
file=$1
shift
export RAY_USAGE_STATS_ENABLED=0
ip link set lo up
ray get-auth-token --generate > /dev/null
ray start --head --disable-usage-stats --include-dashboard=false --node-ip-address=127.0.0.1 \
    --num-cpus=1 --object-store-memory=100000000
timeout 300 "$@" &
until [ -e "$file" ] || ! kill -0 $!; do sleep 0.05; done
pkill -KILL -f '^ray::run_job'
wait $!
