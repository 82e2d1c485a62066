"""Run inside a network namespace: makes a second one, joins both in a Ray cluster, and checks models across them."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEAD, OTHER = "10.77.0.1", "10.77.0.2"  # the two ends of our own veth pair
RAY = str(Path(sys.executable).with_name("ray"))
CHECK = """
import os, signal, sys, time, psutil
from tests.support.ranks import check

llm = check(sys.argv[1], 2, distributed_executor_backend="ray")
(other,) = llm.llm_engine.model_executor.workers
import ray
assert ray.get(other.get_node_ip.remote()) == sys.argv[2]
port = int(llm.llm_engine.model_executor.driver_worker.worker.distributed_init_method.rpartition(":")[2])
listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
assert [address.ip for address in listening if address.port == port] == [os.environ["VLLM_HOST_IP"]]
if sys.argv[1] == "vision":
    ray.kill(other)
    time.sleep(60)
"""


def main():
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", PATH=os.environ["PATH"] + ":/sbin")
    holder = subprocess.Popen(["unshare", "--net", "sleep", "900"])
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    there = f"nsenter --net --target {holder.pid}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        node = "--num-gpus 1 --num-cpus 1 --object-store-memory 100000000 --node-ip-address"
        script = f"""
            ip link add here type veth peer name there netns {holder.pid}
            ip address add {HEAD}/24 dev here && ip link set here up
            {there} sh -c 'ip address add {OTHER}/24 dev there && ip link set there up && ip link set lo up'
            {RAY} start --head --include-dashboard false --temp-dir {folder} {node} {HEAD}
            {there} {RAY} start --address {HEAD}:6379 {node} {OTHER}"""
        subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)
        variables = os.environ | {"RAY_ADDRESS": f"{HEAD}:6379", "VLLM_HOST_IP": HEAD}
        for name in ("dense", "moe", "vision"):
            result = subprocess.run(
                [sys.executable, "-c", CHECK, name, OTHER], env=variables, stdout=subprocess.PIPE, text=True
            )
            expected = (1, True) if name == "vision" else (0, False)  # the last one loses a rank
            assert (result.returncode, "rank 1 died" in result.stdout) == expected, result.stdout


if __name__ == "__main__":
    main()
