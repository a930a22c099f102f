"""What Compose and kustomize make of deploy/, and whether the server would accept it. Nothing here needs a cluster."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import ValidationError

from splitreel_server.settings import ServeSettings

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_ENVIRONMENT = dict(re.findall(r"(SPLITREEL_\w+)=(\S+)", DOCKERFILE))
IMAGE_VOLUMES = set(json.loads(re.search(r"^VOLUME (.+)", DOCKERFILE, re.MULTILINE)[1]))
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))


def settings_in_image(environment):
    """Unlike the server, this refuses a variable that names no option."""
    ours = {name: value for name, value in (IMAGE_ENVIRONMENT | environment).items() if name.startswith("SPLITREEL_")}
    return ServeSettings(**{name.removeprefix("SPLITREEL_").lower(): value for name, value in ours.items()})


def test_the_image_starts_only_with_a_key():
    with pytest.raises(ValidationError, match="needs --api-key"):
        settings_in_image({})
    settings = settings_in_image({"SPLITREEL_API_KEY": "key"})
    assert settings.model == "demo"
    assert str(settings.data_dir) in IMAGE_VOLUMES


def test_the_image_pins_each_dependency_within_its_range():
    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = file["project"]
    extras = project["optional-dependencies"]
    needed = project["dependencies"] + extras["ray"] + extras["flash"] + file["build-system"]["requires"]
    for requirement in map(Requirement, needed):
        pin = PINS.get(canonicalize_name(requirement.name))
        assert pin and pin in requirement.specifier, f"constraints.txt must pin {requirement}"


@pytest.mark.parametrize(
    ("cuda", "package"), [("13.0", "flash-attn-4[cu13]"), ("12.8", "flash-attn-4"), ("None", None)]
)
def test_the_image_has_the_flash_attention_for_its_build_of_torch(run, tmp_path, cuda, package):
    (step,) = [each for each in re.findall(r"^RUN (.+)", DOCKERFILE.replace("\\\n", ""), re.M) if "flash-attn" in each]
    for name, script in {"python": f"echo {cuda}", "pip": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    installed = run("sh", "-c", step.replace("/opt/venv/bin", str(tmp_path))).split()
    assert installed == (["install", "--constraint", "constraints.txt", package] if package else [])


@pytest.fixture
def compose(deploy, tmp_path):
    """Runs `config` on a copy of deploy/ that has the given .env."""
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]) and b"--no-consistency" in _help(command):  # which Compose 1 lacks
            break
    else:
        pytest.skip("Docker Compose 2 is not on PATH; .ci/run shows how to install it")
    folder = shutil.copytree(deploy, tmp_path / "deploy")

    def config(dotenv, *files):
        (folder / ".env").write_text(dotenv)
        arguments = [f"--file={folder / name}" for name in ("compose.yaml", *files)]
        clean = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        return subprocess.run(
            [*command, *arguments, "config", "--format=json"], capture_output=True, text=True, env=clean
        )

    return config


def _help(command):
    return subprocess.run([*command, "config", "--help"], capture_output=True).stdout


def services(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("dotenv", ["", "SPLITREEL_API_KEY="])
def test_compose_has_no_default_key(compose, dotenv):
    done = compose(dotenv)
    assert done.returncode != 0
    assert "put a key in deploy/.env" in done.stderr


def test_compose_gives_the_server_its_gpus_and_settings(compose, deploy):
    server = services(compose("SPLITREEL_API_KEY=key\nSPLITREEL_WORKERS=2"))["splitreel"]
    settings = settings_in_image(server["environment"])
    assert (settings.api_key, settings.workers, settings.devices) == (("key",), 2, ("cuda",))
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert int(server["shm_size"]) >= 2**30
    assert server["ulimits"]["memlock"] == -1
    assert {volume["target"] for volume in server["volumes"]} == IMAGE_VOLUMES
    (scrape,) = yaml.safe_load((deploy / "monitoring/prometheus.yaml").read_text())["scrape_configs"]
    assert scrape["static_configs"] == [{"targets": [f"splitreel:{settings.metrics_port}"]}]


def test_compose_publishes_only_the_api_beyond_loopback(compose):
    found = services(compose("SPLITREEL_API_KEY=key")).values()
    addresses = {port["target"]: port.get("host_ip") for service in found for port in service["ports"]}
    assert addresses == {8000: None, 9090: "127.0.0.1", 3000: "127.0.0.1"}


def test_compose_mounts_each_monitoring_file(compose, deploy):
    found = services(compose("SPLITREEL_API_KEY=key")).values()
    bound = [Path(volume["source"]) for service in found for volume in service["volumes"] if volume["type"] == "bind"]
    assert all(path.is_file() for path in bound)  # Docker would make a folder in a missing file's place
    assert {path.name for path in bound} == {path.name for path in (deploy / "monitoring").iterdir()}


def test_the_cpu_override_asks_for_no_gpu(compose):
    dotenv = "SPLITREEL_API_KEY=key\nTORCH_INDEX=https://example.com/cpu\nPUBLISH=127.0.0.1:8080"
    server = services(compose(dotenv, "compose.cpu.yaml"))["splitreel"]
    assert "nvidia" not in json.dumps(server)
    assert settings_in_image(server["environment"]).devices == ("cpu",)
    assert server["build"]["args"] == {"TORCH_INDEX": "https://example.com/cpu"}
    assert [(port["host_ip"], port["published"]) for port in server["ports"]] == [("127.0.0.1", "8080")]


class Rendered:
    def __init__(self, text):
        self.objects = list(yaml.safe_load_all(text))
        self.pod = self.one("Deployment")["spec"]["template"]
        (self.container,) = self.pod["spec"]["containers"]
        self.environment = {each["name"]: each.get("value", each.get("valueFrom")) for each in self.container["env"]}
        self.settings = settings_in_image(self.environment)

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind):
        (found,) = self.all(kind)
        return found

    def ray_groups(self):
        cluster = self.one("RayCluster")["spec"]
        return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


@pytest.fixture(scope="module")
def base(run, deploy):
    return Rendered(run("kubectl", "kustomize", deploy / "kubernetes/base"))


@pytest.fixture(scope="module")
def kuberay(run, deploy):
    return Rendered(run("kubectl", "kustomize", deploy / "kubernetes/kuberay"))


@pytest.fixture(params=["base", "kuberay"])
def either(request):
    return request.getfixturevalue(request.param)


def selects(selector, thing):
    return selector.items() <= thing["metadata"]["labels"].items()


def test_one_server_owns_the_jobs_and_stays_reachable_while_loading(either):
    deployment, container = either.one("Deployment")["spec"], either.container
    assert (deployment["replicas"], deployment["strategy"]["type"]) == (1, "Recreate")
    assert either.pod["spec"]["enableServiceLinks"] is False
    assert either.pod["spec"]["terminationGracePeriodSeconds"] > 10
    assert {container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")} == {
        "/health"
    }
    assert either.settings.ttl == 7 * 24 * 3600
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert mounts == IMAGE_VOLUMES | {"/dev/shm", str(either.settings.api_key_file.parent)}
    assert not either.settings.api_key and not either.all("Secret")


def test_the_ingress_reaches_the_api_and_prometheus_the_metrics(either):
    service, monitor = either.one("Service"), either.one("ServiceMonitor")["spec"]
    assert selects(service["spec"]["selector"], either.pod)
    assert selects(monitor["selector"]["matchLabels"], service)
    listening = {port["name"]: port["containerPort"] for port in either.container["ports"]}
    leads_to = {port["name"]: listening[port["targetPort"]] for port in service["spec"]["ports"]}
    (path,) = either.one("Ingress")["spec"]["rules"][0]["http"]["paths"]
    assert leads_to[path["backend"]["service"]["port"]["name"]] == either.settings.port
    assert leads_to[monitor["endpoints"][0]["port"]] == either.settings.metrics_port


def test_kubernetes_has_the_same_alerts(base, deploy):
    assert base.one("PrometheusRule")["spec"] == yaml.safe_load((deploy / "monitoring/alerts.yaml").read_text())


def test_each_worker_has_its_gpus(base, kuberay):
    def gpus(pod):
        return pod["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0)

    assert base.settings.devices == kuberay.settings.devices == ("cuda",)
    assert gpus(base.pod) == base.settings.workers
    assert gpus(kuberay.pod) == 0
    in_cluster = sum(group.get("replicas", 1) * gpus(group["template"]) for group in kuberay.ray_groups())
    assert in_cluster == kuberay.settings.workers * kuberay.settings.ranks


def test_a_ray_worker_has_expandable_segments_and_a_volume_for_the_largest_download(kuberay):
    pod = kuberay.ray_groups()[1]["template"]["spec"]
    (container,) = pod["containers"]
    assert {"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:True"} in container["env"]
    (mount,) = [each for each in container["volumeMounts"] if each["mountPath"] == "/cache/models"]
    (volume,) = [each for each in pod["volumes"] if each["name"] == mount["name"]]
    storage = volume["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]["requests"]["storage"]
    assert int(storage.removesuffix("Gi")) * 2**30 > 126e9


def test_the_server_joins_the_ray_cluster_with_its_token(kuberay):
    cluster = kuberay.one("RayCluster")
    name = cluster["metadata"]["name"]
    assert kuberay.settings.ray == f"{name}-head-svc:6379"
    assert cluster["spec"]["rayVersion"] == PINS["ray"]
    assert cluster["spec"]["authOptions"]["mode"] == kuberay.environment["RAY_AUTH_MODE"] == "token"
    assert kuberay.environment["RAY_AUTH_TOKEN"] == {"secretKeyRef": {"name": name, "key": "auth_token"}}
    for group in kuberay.ray_groups():
        (container,) = group["template"]["spec"]["containers"]
        probed = {container[probe]["tcpSocket"]["port"] for probe in ("readinessProbe", "livenessProbe")}
        assert probed == {int(group["rayStartParams"]["node-manager-port"])}


def test_only_ray_nodes_reach_ray(kuberay):
    nodes = [kuberay.pod, *(group["template"] for group in kuberay.ray_groups())]
    for node in nodes:
        policies = [each["spec"] for each in kuberay.all("NetworkPolicy")]
        rules = [r for p in policies if selects(p["podSelector"]["matchLabels"], node) for r in p["ingress"]]
        ((peer,),) = [rule["from"] for rule in rules if "from" in rule]
        assert all(selects(peer["podSelector"]["matchLabels"], other) for other in nodes)
        public = {port["port"] for rule in rules if "from" not in rule for port in rule["ports"]}
        assert public == ({kuberay.settings.port, kuberay.settings.metrics_port} if node is kuberay.pod else set())


def test_the_manuals_overlay_sets_the_host_the_model_and_every_image(run, deploy, tmp_path):
    (overlay,) = re.findall(r"```yaml\n(.+?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    mine = shutil.copytree(deploy / "kubernetes", tmp_path / "kubernetes") / "mine"
    mine.mkdir()
    (mine / "kustomization.yaml").write_text(overlay.replace("../base", "../kuberay"))
    rendered = Rendered(text := run("kubectl", "kustomize", mine))
    assert re.findall(r"image: (\S+)", text) == ["registry.example.com/splitreel:0.1.0"] * 3
    assert "splitreel.example.com" not in text
    assert rendered.settings.model.startswith("Wan-AI/")
