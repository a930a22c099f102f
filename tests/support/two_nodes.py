"""A Ray cluster on loopback: a head with no CPUs, and two nodes of one. Each line of input names a node to kill."""

import json
import os
import sys

from splitreel_server.workers.private_ray import private_cluster

with private_cluster():
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 2**27}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
try:
    nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    print(json.dumps({"address": cluster.address} | {k: v for k, v in os.environ.items() if k.startswith("RAY_")}))
    sys.stdout.flush()
    for line in sys.stdin:
        (node,) = (node for node in nodes if node.node_id.startswith(line.strip()))
        cluster.remove_node(node, allow_graceful=False)
finally:
    cluster.shutdown()
