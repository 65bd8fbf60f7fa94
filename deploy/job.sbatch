#!/usr/bin/env bash
# A scheduler, a worker on every GPU of every node, and your script, all in one SLURM job.
# Submit it with distrag's environment active, from a folder that the nodes share:
#
#   sbatch --partition=gpu --account=ours deploy/job.sbatch analysis.py [ARGUMENT...]
#   sbatch --gres=none deploy/job.sbatch analysis.py      # a worker on every core instead
#
# In the script, `distributed.Client()` connects. To choose the network, set DISTRAG_INTERFACE, as in ib0.
#
#SBATCH --job-name=distrag
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=4G
#SBATCH --time=01:00:00
set -euo pipefail

[[ $# -gt 0 ]] || { echo "name a Python script: sbatch deploy/job.sbatch analysis.py" >&2; exit 2; }
python -c 'import distrag' || { echo "activate an environment that has distrag, then submit again" >&2; exit 2; }

private=$(mktemp -d "$PWD/.distrag-$SLURM_JOB_ID-XXXXXX")
started=()
finish() {
  kill "${started[@]}" 2>/dev/null || true
  rm -rf "$private"
}
trap finish EXIT

# A Dask scheduler runs anyone's code, so only holders of this job's own key get in.
python - "$private/key.pem" <<'PYTHON' || { echo "the TLS key needs distrag's slurm extra" >&2; exit 2; }
import pathlib, sys
from distributed import Security

made = Security.temporary()
pathlib.Path(sys.argv[1]).write_text(made.tls_client_key + made.tls_client_cert)
PYTHON
for use in CA_FILE SCHEDULER__CERT WORKER__CERT CLIENT__CERT; do
  export "DASK_DISTRIBUTED__COMM__TLS__$use=$private/key.pem"
done
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
network=(--protocol tls --dashboard-address 127.0.0.1:0 ${DISTRAG_INTERFACE:+--interface "$DISTRAG_INTERFACE"})

python -m distributed.cli.dask_scheduler "${network[@]}" --port 0 --preload distrag.scheduler.tls \
  --scheduler-file "$private/scheduler.json" &
started+=($!)
until [[ -s $private/scheduler.json ]]; do
  kill -0 "${started[0]}" 2>/dev/null || { echo "the scheduler did not start" >&2; exit 1; }
  sleep 0.5
done
DASK_SCHEDULER_ADDRESS=$(python -c 'import json, sys; print(json.load(sys.stdin)["address"])' <"$private/scheduler.json")
export DASK_SCHEDULER_ADDRESS

cores=$SLURM_CPUS_PER_TASK
if [[ ${SLURM_GPUS_ON_NODE:-0} -gt 0 ]]; then
  per_node=$SLURM_GPUS_ON_NODE
  worker=(python -m dask_cuda.cli)
else
  per_node=$cores
  worker=(env CUDA_VISIBLE_DEVICES= python -m distributed.cli.dask_worker --nworkers "$cores")
fi
megabytes=${SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * cores))}
memory=auto  # --mem=0 asks for all of a node's
((megabytes == 0)) || memory=$((megabytes / per_node))MiB
DASK_DISTRAG__READ_THREADS=$((cores > per_node ? cores / per_node : 1)) srun --cpus-per-task="$cores" \
  "${worker[@]}" "${network[@]}" --nthreads 1 --memory-limit "$memory" --death-timeout 60 &
started+=($!)

python - $((per_node * SLURM_JOB_NUM_NODES)) <<'PYTHON' &
import sys
from distributed import Client

with Client() as client:
    client.wait_for_workers(int(sys.argv[1]), timeout="10 minutes")
PYTHON
started+=($!)
while kill -0 "${started[2]}" 2>/dev/null; do
  kill -0 "${started[1]}" 2>/dev/null || { echo "the workers did not start; their errors are above" >&2; exit 1; }
  sleep 0.5
done
wait "${started[2]}"
unset 'started[2]'

python "$@"
