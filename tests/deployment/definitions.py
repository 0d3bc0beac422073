"""Containers and routes, read from the rendered Compose file and manifests."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())


@dataclass
class Container:
    image: str
    command: list
    environment: dict
    probes: list = field(default_factory=list)  # each a URL or a command
    mounts: dict = field(default_factory=dict)  # the kind of volume at each path
    user: int | None = None  # None: the image's
    read_only: bool = False


@dataclass
class Deployment:
    containers: dict
    caddyfile: str


def _names(lines):
    found = (re.match(r"[\w.-]+", line) for line in lines)
    return {re.sub(r"[_.]", "-", name[0].lower()) for name in found if name}


def listed(file):
    return _names((ROOT / "deploy" / file).read_text().splitlines())


def dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return _names(project["dependencies"] + project["optional-dependencies"]["server"])


def program(name):
    if not (shutil.which(name) or os.environ.get("CI")):
        pytest.skip(f"{name} not found; see `make servers`")
    return name


@cache
def secrets(kind):
    lines = subprocess.check_output([ROOT / "deploy/new-secrets", kind], text=True).splitlines()
    return dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))


def compose_config(variables, *more_files):
    command = [program("docker-compose"), "--env-file", os.devnull, "--profile", "gpu"]
    command += [f"--file={file}" for file in ("docker-compose.yml", *more_files)]
    variables = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run(
        [*command, "config", "--format=json"],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )


def compose_services(*more_files, **variables):
    rendered = compose_config(secrets("compose") | variables, *more_files)
    assert (rendered.returncode, rendered.stderr) == (0, "")
    return json.loads(rendered.stdout)["services"]


def from_compose():
    containers = {}
    for name, service in compose_services().items():
        kind, *test = service.get("healthcheck", {}).get("test", [None])
        containers[name] = Container(
            service.get("image") or f"histopick-{service['build']['target']}",
            service["command"],
            service.get("environment", {}),
            {"CMD": [test], "CMD-SHELL": [["sh", "-c", *test]], None: []}[kind],
            {volume["target"]: volume["type"] for volume in service.get("volumes", [])},
            service.get("user"),
            service.get("read_only", False),
        )
    return Deployment(containers, (ROOT / "deploy/Caddyfile").read_text())


@cache
def manifests(overlay):
    command = [program("kubectl"), "kustomize", ROOT / "k8s/overlays" / overlay]
    return list(yaml.safe_load_all(subprocess.check_output(command)))


def of_kind(overlay, kind):
    return {m["metadata"]["name"]: m for m in manifests(overlay) if m["kind"] == kind}


def pod_templates(overlay):
    specs = {
        m["metadata"]["name"]: m["spec"].get("jobTargetRef")
        or m["spec"].get("jobTemplate", m)["spec"]
        for m in manifests(overlay)
        if m["kind"] in ("Deployment", "StatefulSet", "Job", "CronJob", "ScaledJob")
    }
    return {name: spec["template"] for name, spec in specs.items()}


def secret_of(overlay):
    """For production, only the keys that its example asks for."""
    example = ROOT / "k8s/overlays" / overlay / "secret.env.example"
    generated = secrets("kubernetes")
    keys = re.findall(r"^(\w+)=", example.read_text(), re.M) if example.exists() else generated
    return {key: generated[key] for key in keys}


def from_overlay(overlay):
    containers = {name: _container(overlay, pod) for name, pod in pod_templates(overlay).items()}
    routes = []
    for path in of_kind(overlay, "Ingress")["histopick"]["spec"]["rules"][0]["http"]["paths"]:
        below = f"{path['path'].rstrip('/')}/*" if path["pathType"] == "Prefix" else ""
        upstream = _behind(overlay, path["backend"]["service"])
        routes.append((path["path"], f"path {path['path']} {below}", upstream))
    # An Ingress takes the longest path that matches.
    routes.sort(key=lambda route: -len(route[0]))
    rules = "".join(f"@{n} {m}\nreverse_proxy @{n} {to}\n" for n, (_, m, to) in enumerate(routes))
    options = "{\nadmin off\npersist_config off\nauto_https off\n}\n"
    return Deployment(containers, f"{options}:8000 {{\nroute {{\n{rules}}}\n}}")


def _behind(overlay, backend):
    """The workload that a Service's selector finds, with the port that it listens on."""
    service = of_kind(overlay, "Service")[backend["name"]]["spec"]
    [port] = [port for port in service["ports"] if port["name"] == backend["port"]["name"]]
    [(name, pod)] = [
        (name, pod)
        for name, pod in pod_templates(overlay).items()
        if service["selector"].items() <= pod["metadata"]["labels"].items()
    ]
    return f"{name}:{_port(pod['spec']['containers'][0], port['targetPort'])}"


def _port(container, name):
    return {port["name"]: port["containerPort"] for port in container["ports"]}[name]


def _container(overlay, pod):
    [container], variables, probes = pod["spec"]["containers"], {}, []
    for source in container.get("envFrom", []):
        variables |= of_kind(overlay, "ConfigMap")[source["configMapRef"]["name"]]["data"]
    for variable in container.get("env", []):
        match variable:
            case {"value": value}:
                variables[variable["name"]] = value
            case {"valueFrom": {"secretKeyRef": {"name": "histopick", "key": key}}}:
                variables[variable["name"]] = secret_of(overlay)[key]
            case {"valueFrom": {"resourceFieldRef": _}}:
                variables[variable["name"]] = "1"
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        match container.get(kind):
            case {"httpGet": {"path": path, "port": port}}:
                probes.append(f"http://127.0.0.1:{_port(container, port)}{path}")
            case {"exec": {"command": command}}:
                probes.append(command)
    arguments = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], a) for a in container["args"]]
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    mounts = {
        mount["mountPath"]: "emptyDir" if "emptyDir" in volumes.get(mount["name"], ()) else "claim"
        for mount in container.get("volumeMounts", [])
    }
    security = pod["spec"]["securityContext"] | container["securityContext"]
    return Container(
        container["image"].rpartition("/")[2].partition(":")[0],
        arguments,
        variables,
        probes,
        mounts,
        security.get("runAsUser"),
        security.get("readOnlyRootFilesystem", False),
    )
