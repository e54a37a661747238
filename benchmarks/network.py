"""The step benchmark on two ranks in network namespaces of their own, over a limited link.

It needs Linux, root and iproute2. The link is a veth pair that a token bucket limits each way.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

from mc_modules.cli.arguments import Parser

from . import waiting

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # they exist inside the two namespaces alone


def run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=waiting.SECONDS)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--rate", default="1gbit", help="of the link, as tc writes it")
    parser.add_argument("workload", nargs="?", default="brief", help="one of benchmarks.step's")
    args = parser.parse_args()
    hosts = [f"mc-modules-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            run(f"ip netns add {host}")
            cleanup.callback(run, f"ip netns delete {host}")
        run(f"ip link add link0 netns {hosts[0]} type veth peer name link0 netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            run(f"ip -n {host} address add {address}/24 dev link0")
            for link in ("link0", "lo"):
                run(f"ip -n {host} link set {link} up")
            run(f"tc -n {host} qdisc add dev link0 root tbf rate {args.rate} burst 256kb limit 8mb")
        print(f"A link of {args.rate} a second each way", flush=True)
        meeting = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        step = [sys.executable, "-W", "ignore", "-m", "benchmarks.step", args.workload]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, *step],
                env={**os.environ, **meeting, "GLOO_SOCKET_IFNAME": "link0", "RANK": str(rank)},
            )
            for rank, host in enumerate(hosts)
        ]
        for rank in ranks:
            cleanup.callback(waiting.stop, rank)
        if any(rank.wait(timeout=900) for rank in ranks):
            sys.exit("A rank failed.")


if __name__ == "__main__":
    main()
