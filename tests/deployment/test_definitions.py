"""What can be checked without running a container."""

import os
import secrets
import subprocess
import time
from contextlib import ExitStack

import pytest
import yaml

from tests.deployment import definitions
from tests.deployment.definitions import (
    OVERLAYS,
    compose_config,
    compose_services,
    manifests,
    of_kind,
    pod_templates,
    program,
)
from tests.processes import until
from tools.servers import free_port

# Those of KEDA's ScaledJobSpec that are in use.
SCALED_JOB_FIELDS = {"jobTargetRef", "maxReplicaCount", "pollingInterval", "rollout", "triggers"}
SCALED_JOB_FIELDS |= {"successfulJobsHistoryLimit", "failedJobsHistoryLimit"}
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def test_compose_publishes_one_port_and_checks_every_services_health():
    services = compose_services()
    assert [name for name, service in services.items() if "ports" in service] == ["proxy"]
    assert [name for name, service in services.items() if "healthcheck" not in service] == [
        "migrate"
    ]
    opened = compose_services("deploy/compose.remote-workers.yml", STORES_ADDRESS="192.0.2.1")
    assert opened["postgres"]["ports"][0]["host_ip"] == "192.0.2.1"


@pytest.mark.parametrize("name", ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "MINIO_PASSWORD"])
def test_no_secret_has_a_default(name):
    generated = definitions.secrets("compose")
    assert name in compose_config(generated | {name: ""}).stderr
    assert generated[name] not in definitions.secrets.__wrapped__("compose").values()


@pytest.mark.parametrize("image", ["api", "worker"])
def test_the_images_pin_every_dependency(image):
    listed = definitions.listed
    assert (
        listed(f"{image}-requirements.txt") < definitions.dependencies() < listed("constraints.txt")
    )


@each_overlay
def test_keda_scales_each_pool(overlay):
    """A dry run would miss a wrong target, trigger type or key."""
    scaled = of_kind(overlay, "ScaledJob")
    assert set(scaled) == {"worker-cpu", "worker-gpu", "worker-train"}
    assert not scaled.keys() & {*of_kind(overlay, "Job"), *of_kind(overlay, "Deployment")}
    for name, spec in ((name, each["spec"]) for name, each in scaled.items()):
        [container] = spec["jobTargetRef"]["template"]["spec"]["containers"]
        [trigger], pool = spec["triggers"], container["args"][-1]
        assert (name, spec["rollout"]) == (f"worker-{pool}", {"strategy": "gradual"})
        assert spec.keys() <= SCALED_JOB_FIELDS
        assert container["image"].startswith("registry.example.org/")
        assert (trigger["type"], set(trigger["metadata"])) == (
            "postgresql",
            {"query", "targetQueryValue"},
        )
        assert f"pool = '{pool}'" in trigger["metadata"]["query"]
        login = of_kind(overlay, "TriggerAuthentication")[trigger["authenticationRef"]["name"]]
        [reference] = login["spec"]["secretTargetRef"]
        assert reference["parameter"] == "connection"
        assert reference["key"] in definitions.secret_of(overlay)
        has_gpu = "nvidia.com/gpu" in container["resources"]["limits"]
        assert has_gpu == (pool != "cpu")


@each_overlay
def test_the_network_lets_out_just_the_pods_that_have_a_store(overlay):
    selector = of_kind(overlay, "NetworkPolicy")["to-stores"]["spec"]["podSelector"]
    [label] = [each["key"] for each in selector["matchExpressions"]]
    containers = definitions.from_overlay(overlay).containers
    for name, pod in pod_templates(overlay).items():
        has_database = "HISTOPICK_DATABASE_URL" in containers[name].environment
        assert (label in pod["metadata"]["labels"]) == has_database, name


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A real API server, with no nodes."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    etcd, peers, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters")
    options = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": "certs",
        "token-auth-file": "tokens",
        "authorization-mode": "RBAC",
        "service-account-key-file": "key",
        "service-account-signing-key-file": "key",
        "service-account-issuer": "https://127.0.0.1",
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    commands = [
        [
            program("etcd"),
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            "--unsafe-no-fsync",
        ],
        [program("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items())],
    ]

    def kubectl(*arguments, documents=()):
        login = [f"--server=https://127.0.0.1:{port}", f"--token={token}"]
        login += ["--certificate-authority=certs/apiserver.crt", "--warnings-as-errors"]
        return subprocess.run(
            ["kubectl", *login, *arguments],
            input=yaml.safe_dump_all(documents),
            env={"PATH": os.environ["PATH"], "HOME": str(folder)},
            cwd=folder,
            capture_output=True,
            text=True,
        )

    with ExitStack() as cleanup, (folder / "log").open("w") as log:
        for command in commands:
            process = cleanup.enter_context(
                subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            )
            cleanup.callback(process.kill)
        until(lambda: time.sleep(0.5) or kubectl("get", "--raw=/readyz").returncode == 0)
        namespace = of_kind(OVERLAYS[0], "Namespace").values()
        kubectl("apply", "-f-", documents=namespace).check_returncode()
        kubectl("create", "serviceaccount", "default", "-n=histopick").check_returncode()
        yield kubectl


def objections(kubectl, documents):
    result = kubectl("apply", "--dry-run=server", "-f-", documents=documents)
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr


def pod_of(name, template):
    claims = [{"name": "data", "emptyDir": {}}]  # a StatefulSet would add its own
    spec = {"volumes": claims} | template["spec"]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "histopick"},
        "spec": spec,
    }


@each_overlay
def test_the_api_server_accepts_an_overlay_and_its_pods(kubectl, overlay):
    built_in = [each for each in manifests(overlay) if "keda.sh" not in each["apiVersion"]]
    pods = [pod_of(name, template) for name, template in pod_templates(overlay).items()]
    started = [
        each | {"apiVersion": "batch/v1", "kind": "Job", "spec": each["spec"]["jobTargetRef"]}
        for each in of_kind(overlay, "ScaledJob").values()
    ]
    assert objections(kubectl, [*built_in, *started, *pods]) == ""
    del pods[0]["spec"]["securityContext"]
    assert 'violates PodSecurity "restricted' in objections(kubectl, pods[:1])


@each_overlay
def test_it_accepts_the_scalers_login_with_kedas_schema(kubectl, overlay, real_data):
    kubectl("apply", "--server-side", "-f", real_data / "keda")
    kubectl("wait", "--for=condition=established", "crd", "--all").check_returncode()
    assert objections(kubectl, of_kind(overlay, "TriggerAuthentication").values()) == ""
