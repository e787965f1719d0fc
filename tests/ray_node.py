"""`ray start`, kept to loopback, and without the process that probes cloud metadata services."""

from ray._private import ray_constants, services
from ray._private.node import Node
from ray.scripts.scripts import main

if __name__ == "__main__":
    Node.start_api_server = lambda *_, **__: None
    services.get_node_ip_address = lambda *_: "127.0.0.1"
    # The variable that keeps Ray's other processes on loopback would also forbid a second node.
    ray_constants.ENABLE_RAY_CLUSTER = True
    main()
