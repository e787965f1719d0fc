"""`ray start` without Ray's dashboard process, which asks cloud metadata services where it is."""

from ray._private.node import Node
from ray.scripts.scripts import main

if __name__ == "__main__":
    Node.start_api_server = lambda *_, **__: None
    main()
