#!/usr/bin/env bash
# Partitions, trains or infers on several hosts, which meet by torchrun's elastic rendezvous. Run the same line on each:
#
#   RENDEZVOUS=10.0.0.1 NODES=4 launch/nodes.sh train config=ugnn.yaml
#
#   RENDEZVOUS  one of the hosts, as HOST or HOST:PORT (29400). The job ends if that host is lost.
#   NODES       how many hosts; or LEAST:MOST, to go on as they leave and join
#   RANKS       on each host (one for each GPU that CUDA_VISIBLE_DEVICES leaves; with none, or to partition, 1)
#   RESTARTS    how often the ranks are started again after a failure (3)
#   JOB         a name, for jobs that share a rendezvous (ugnn)
#   ADDRESS     by which the others reach this host (the one on its route to the rendezvous)
#   RENDEZVOUS_CONF  more of torchrun's --rdzv-conf, such as join_timeout=3600
#   TORCH_ELASTIC_SHUTDOWN_TIMEOUT  the seconds that ranks have to save their step after SIGTERM (110)
set -euo pipefail

if [[ ! ${1:-} =~ ^(partition|train|infer|doctor)$ ]]; then
    echo "usage: RENDEZVOUS=HOST NODES=N $0 partition|train|infer|doctor [key=value ...]" >&2
    exit 2
fi
if [[ $1 == doctor ]]; then RESTARTS=0; fi # A failed check would only fail again.
: "${RENDEZVOUS:?name one of the hosts}" "${NODES:?give the number of hosts}"

host=${RENDEZVOUS%:*}
[[ $RENDEZVOUS == *:* ]] || RENDEZVOUS+=:29400
if ! target=$(getent ahostsv4 "$host" | awk 'NR == 1 { print $1 }'); then
    echo "error: RENDEZVOUS names $host, which has no IPv4 address" >&2
    exit 1
fi
route=$(ip -o route get "$target")
own=${route##* src }
own=${own%% *}
# torchrun would go by the host's name, which many systems map to loopback. The others know this one by its given name.
if [[ $route == local* ]]; then is_host=true own=$host; else is_host=false; fi

# torchrun can count GPUs too, but where torch cannot use them it would stop before a rank could say why.
if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    gpus=$(awk -F, '{ print NF }' <<<"$CUDA_VISIBLE_DEVICES")
else
    gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
fi
ranks=$((gpus > 0 ? gpus : 1))
if [[ $1 == partition ]]; then ranks=1; fi # Its threads take all the cores.
# torchrun would kill a rank 30 s after SIGTERM, perhaps while it saves. torch 2.11 would refuse this as an option.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}

exec torchrun --nnodes="$NODES" --nproc-per-node="${RANKS:-$ranks}" --max-restarts="${RESTARTS:-3}" \
    --rdzv-backend=c10d --rdzv-endpoint="$RENDEZVOUS" --rdzv-id="${JOB:-ugnn}" \
    --rdzv-conf="is_host=$is_host${RENDEZVOUS_CONF:+,$RENDEZVOUS_CONF}" --local-addr="${ADDRESS:-$own}" \
    --no-python ugnn "$@"
