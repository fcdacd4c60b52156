# Source this before anything imports vLLM or tpu-inference off a TPU.

# Without these, tpu-inference asks the cloud's metadata server, with no timeout.
export JAX_PLATFORMS=cpu TPU_NAME=cpu TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_ID=0
export TPU_WORKER_HOSTNAMES=localhost TPU_SKIP_MDS_QUERY=1
# Without these, vLLM opens a socket towards a public address to learn its own, and reports its usage.
export VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
