"""Against a real API server on loopback. No pods run."""

import contextlib
import os
import re
import subprocess
import time

import pytest
import yaml

from tests.support.server import free_port
from tests.support.trees import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]
BIN = ROOT / ".venv-kubernetes/bin"
OVERLAYS = ["deploy", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("deploy/overlays/*"))]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run(["openssl", "genrsa", "-out", "key"], cwd=folder, check=True, capture_output=True)
    (folder / "tokens").write_text("test,test,1,system:masters\n")
    commands = [
        f"etcd --listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peer}",
        f"""kube-apiserver --etcd-servers {store} --secure-port {port} --cert-dir certs --bind-address 127.0.0.1
            --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
            --service-account-key-file key --service-account-signing-key-file key --token-auth-file tokens
            --service-account-issuer https://localhost""",
    ]

    def kubectl(*arguments, stdin=None):
        options = f"--kubeconfig /dev/null --server https://127.0.0.1:{port} --token test --insecure-skip-tls-verify"
        command = [BIN / "kubectl", *options.split(), "--cache-dir", folder / "cache", *arguments]
        return subprocess.run(command, input=stdin, cwd=ROOT, capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(
                subprocess.Popen(f"{BIN}/{command}".split(), cwd=folder, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        deadline = time.monotonic() + 120
        while kubectl("get", "namespace", "default").returncode:
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield kubectl


def built(kubectl, overlay):
    result = kubectl("kustomize", overlay)
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def pod_of(objects):
    return next(each for each in objects if each["kind"] == "Deployment")["spec"]["template"]["spec"]


def apply(kubectl, objects):
    return kubectl("create", "--validate=strict", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(objects))


def test_apply_gives_the_bi_v100s_deployment(kubectl):
    assert kubectl("apply", "--validate=strict", "-k", "deploy").returncode == 0
    stored = yaml.safe_load(kubectl("get", "deployment", "vllm-graft", "-o", "yaml").stdout)
    assert stored["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {"iluvatar.com/gpu": "4"}
    assert kubectl("delete", "-k", "deploy").returncode == 0


def test_the_manuals_secret_has_the_keys_that_the_pods_read(kubectl):
    words = re.search(r"^kubectl (create secret .*?[^\\])$", (ROOT / "docs/kubernetes.md").read_text(), re.M | re.S)[1]
    arguments = subprocess.check_output(f"printf '%s\\n' {words}", shell=True, text=True).split()
    secret = yaml.safe_load(kubectl(*arguments, "-o", "yaml").stdout)
    manifests = "".join(path.read_text() for path in ROOT.glob("deploy/**/*.yaml"))
    wanted = set(re.findall(r"secretKeyRef: {name: (.+), key: (.+)}", manifests))
    assert {(secret["metadata"]["name"], key) for key in secret["data"]} == wanted


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_is_accepted_and_its_flags_parse(kubectl, overlay):
    from vllm.entrypoints.openai.cli_args import make_arg_parser
    from vllm.utils import FlexibleArgumentParser

    objects = [each for each in built(kubectl, overlay) if each["kind"] != "RayCluster"]
    assert (result := apply(kubectl, objects)).returncode == 0, result.stderr
    (server,) = pod_of(objects)["containers"]
    (ranks,) = (variable["value"] for variable in server["env"] if variable["name"] == "RANKS")
    flags = [flag.replace("$(RANKS)", ranks) for flag in server["args"]]
    assert make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", *flags]).tensor_parallel_size == int(ranks)

    server["misspelt"] = True
    assert "unknown field" in apply(kubectl, objects).stderr


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlays_image_is_a_target_whose_user_it_allows(kubectl, overlay):
    pod = pod_of(built(kubectl, overlay))
    image, rules = pod["containers"][0]["image"], pod["securityContext"]
    command = [ROOT / "scripts/build-image", image.partition(":")[2]]
    words = subprocess.check_output(command, env=os.environ | {"BUILDER": "echo"}, text=True).split()
    assert image in words
    assert rules["runAsNonRoot"] == (f"RUN_AS={rules.get('runAsUser', 10001)}" in words)


def test_the_ascend_pod_loads_cann_and_then_serves_through_runner_v2(kubectl, tmp_path):
    """Its command runs here, on stand-ins for CANN's two scripts and for the server."""
    (server,) = pod_of(built(kubectl, "deploy/overlays/ascend"))["containers"]
    for library in ("ascend-toolkit", "nnal/atb"):
        (tmp_path / library).mkdir(parents=True)
        (tmp_path / library / "set_env.sh").write_text(f'export LOADED="$LOADED {library}"')
    (tmp_path / "vllm-graft").write_text('#!/bin/sh\necho $LOADED "v2=$VLLM_USE_V2_MODEL_RUNNER" "$@"')
    (tmp_path / "vllm-graft").chmod(0o755)
    command = [word.replace("/usr/local/Ascend", str(tmp_path)) for word in server["command"]]
    variables = {each["name"]: each.get("value", "") for each in server["env"]} | {"PATH": f"{tmp_path}:{os.defpath}"}
    words = subprocess.check_output([*command, *server["args"]], env=variables, text=True).split()
    assert words == ["ascend-toolkit", "nnal/atb", "v2=1", "serve", *server["args"]]


def test_the_ray_cluster_fits_kuberays_schema(kubectl, request):
    if not (definition := request.config.getoption("--kuberay-crd")):
        pytest.skip("needs --kuberay-crd")
    assert kubectl("create", "-f", definition).returncode == 0
    established = ["wait", "--for=condition=established", "crd/rayclusters.ray.io"]
    assert any(kubectl(*established).returncode == 0 for _ in range(50))  # it fails until there is a status
    (cluster,) = (each for each in built(kubectl, "deploy/overlays/ray") if each["kind"] == "RayCluster")
    assert (result := apply(kubectl, [cluster])).returncode == 0, result.stderr
    cluster["spec"]["misspelt"] = True
    assert "unknown field" in apply(kubectl, [cluster]).stderr
