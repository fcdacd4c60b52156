"""Runs vLLM's own engine on a real Ray cluster, whose nodes are all on this machine."""

import concurrent.futures
import os
import socket
import tempfile

from tests.integrations.real_vllm import engines

_HOSTS = {"num_cpus": 0, "resources": {"TPU": 1}, "node_ip_address": "127.0.0.1", "include_dashboard": False}


def run(model, requests, *, nodes, **options):
    """`nodes` has each node's own variables. A node lacks the plug-in's switch."""
    with concurrent.futures.ProcessPoolExecutor(1, engines._context) as pool:
        return pool.submit(_run, model, requests, nodes, options).result()


def _run(model, requests, nodes, options):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray may start only under with-ray."
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # It starts even with no dashboard, and asks which cloud this is even with no usage statistics.
    Node.start_api_server = lambda *args, **kwargs: None
    os.environ.pop("TPU_SPEC_VLLM", None)
    cluster = Cluster(enable_token_auth=False)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path has to be short
        os.environ["RAY_TMPDIR"] = folder
        try:
            for own in nodes:
                cluster.add_node(env_vars=own, no_monitor=True, **_HOSTS)
            ray.init(cluster.address, _node_ip_address="127.0.0.1")
            os.environ["TPU_MULTIHOST_BACKEND"] = "ray"
            return engines._run(model, requests, **options)
        except Exception as error:  # Ray's errors cannot be read where it is not running
            raise RuntimeError(str(error)) from error
        finally:
            ray.shutdown()
            cluster.shutdown()
