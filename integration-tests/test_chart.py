"""Tests the Helm chart, as far as that is possible without a cluster."""

import json
import re
import subprocess
from base64 import b64decode
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import kubernetes_validate
import pytest
import yaml

from harness.hub import LocalServer
from harness.programs import installed
from harness.server import lorabay, wait_until

CHART = Path(__file__).parents[1] / "deploy" / "lorabay"
REQUIRED = {"image": "example.com/lorabay:1", "model": "acme/base"}
VALUES = {
    "default": {},
    "gpu": {"gpu": {"count": 2}, "runtimeClassName": "nvidia", "strategy": {"type": "Recreate"}},
    "claims": {
        "registry": {"enabled": True, "existingClaim": "shared"},
        "adapterClaim": "adapters",
        "cacheClaim": "cache",
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    },
    "s3": {
        "replicas": 2,
        "registry": {"s3": "s3://registry/chart"},
        "tenants": {"secretName": "customers", "key": "list"},
    },
    "fleet": {
        "replicas": 3,
        "port": 8000,
        "args": ["--adapter-memory-fraction", 0.2],
        "env": [{"name": "LOG_LEVEL", "value": "info"}],
        "secret": {"name": "keys", "keys": ["LORABAY_API_KEY", "LORABAY_ADMIN_KEY", "HF_TOKEN"]},
        "shutdown": {"timeoutSeconds": 120},
        "registry": {"enabled": True, "storageClass": "nfs"},
        "inferencePool": {"enabled": True, "istio": True, "parentRefs": [{"name": "gateway"}]},
        "imagePullSecrets": [{"name": "pull"}],
        "serviceAccountName": "s3-reader",
        "podAnnotations": {"prometheus.io/scrape": "true"},
        "nodeSelector": {"pool": "inference"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    },
}


def helm(*arguments, values):
    command = [installed("helm"), *arguments, CHART, "--values", "-"]
    values = json.dumps(REQUIRED | values)
    # Without a kubeconfig, helm reaches no cluster but a test's fake one.
    with TemporaryDirectory() as home:
        env = {"HOME": home}
        return subprocess.run(command, input=values, env=env, capture_output=True, text=True)


class FakeCluster(LocalServer):
    """A fake Kubernetes API server, which has the objects of an earlier install."""

    def __init__(self, objects):
        super().__init__(ClusterHandler)
        self.flags = ("--dry-run=server", "--kube-apiserver", self.url)
        self.flags += ("--is-upgrade", "--disable-openapi-validation")
        apps = {"name": "apps", "versions": [{"groupVersion": "apps/v1", "version": "v1"}]}
        self.responses = {
            "/version": {"major": "1", "minor": "34", "gitVersion": "v1.34.0"},
            "/api": {"versions": ["v1"]},
            "/apis": {"groups": [apps]},
            "/api/v1": {"groupVersion": "v1", "resources": []},
            "/apis/apps/v1": {"groupVersion": "apps/v1", "resources": []},
        }
        for (kind, name), manifest in objects.items():
            group = "/apis/apps/v1" if kind == "Deployment" else "/api/v1"
            resource = {"kind": kind, "name": f"{kind.lower()}s", "namespaced": True}
            self.responses[group]["resources"].append(resource)
            self.responses[f"{group}/namespaces/team/{resource['name']}/{name}"] = manifest


class ClusterHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.owner.responses.get(self.path.partition("?")[0])
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body or {}).encode())

    def log_message(self, *_):
        pass


def render(values, *flags):
    """Returns the chart's manifests, keyed by kind and name."""
    result = helm("template", "demo", "--namespace", "team", *flags, values=values)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in objects}


def pod(objects, name="demo"):
    """Returns a deployment's pod spec and its only container."""
    spec = objects["Deployment", name]["spec"]["template"]["spec"]
    [container] = spec["containers"]
    return spec, container


def selected_deployments(objects, selector):
    deployments = {
        name: manifest for (kind, name), manifest in objects.items() if kind == "Deployment"
    }
    return [
        name
        for name, deployment in deployments.items()
        if selector.items() <= deployment["spec"]["template"]["metadata"]["labels"].items()
    ]


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_the_chart_passes_lint_and_the_schemas_of_kubernetes(values):
    lint = helm("lint", "--strict", values=values)
    assert lint.returncode == 0, lint.stdout
    objects = render(values)
    for (kind, name), manifest in objects.items():
        if kind not in ("InferencePool", "HTTPRoute", "DestinationRule"):
            kubernetes_validate.validate(
                manifest, kubernetes_validate.latest_version(), strict=True
            )
        if kind == "Service":
            assert selected_deployments(objects, manifest["spec"]["selector"]) == [name]
    spec, container = pod(objects)
    mounted = [mount["name"] for mount in container["volumeMounts"]]
    assert mounted == [volume["name"] for volume in spec["volumes"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "set model"),
        ({"image": ""}, "set image"),
        ({"secrets": {"name": "keys"}}, "secrets"),
        ({"gpu": {"count": -1}}, "count"),
        ({"registry": {"s3": "bucket/prefix"}}, "s3"),
        ({"registry": {"s3": "s3://a", "existingClaim": "b"}}, "unset registry.existingClaim"),
        ({"registry": {"s3": "s3://a", "enabled": False}}, "needs registry.enabled"),
        ({"registry": {"s3": "s3://a"}, "args": ["--adapter-registry=/b"]}, "not both"),
        ({"tenants": {"secretName": "a"}, "args": ["--tenants=/b"]}, "not both"),
    ],
)
def test_missing_and_misspelt_values_are_refused(values, message):
    result = helm("template", values=values)
    assert result.returncode != 0
    assert message in result.stderr


def generated_keys(objects):
    """Returns the generated keys that the pod gets, by environment variable."""
    found = {}
    for variable in pod(objects)[1].get("env", []):
        source = variable.get("valueFrom", {}).get("secretKeyRef", {})
        if secret := objects.get(("Secret", source.get("name"))):
            found[variable["name"]] = b64decode(secret["data"][source["key"]]).decode()
    return found


def access_modes(objects):
    return objects["PersistentVolumeClaim", "demo"]["spec"]["accessModes"]


def test_each_install_gets_its_own_keys_and_an_upgrade_keeps_them():
    first = render({})
    other = render({})
    assert len({*generated_keys(first).values(), *generated_keys(other).values()}) == 4
    assert all(len(key) >= 32 for key in generated_keys(first).values())
    with FakeCluster(first) as cluster:
        assert generated_keys(render({"port": 8000}, *cluster.flags)) == generated_keys(first)


@pytest.mark.parametrize(
    ("values", "generated"),
    [
        ({"secret": {"name": "own", "keys": ["HF_TOKEN"]}}, ["API", "ADMIN"]),
        ({"secret": {"name": "own", "keys": ["LORABAY_ADMIN_KEY"]}}, ["API"]),
        ({"secret": {"name": "own"}}, []),
        ({"env": [{"name": "VLLM_API_KEY", "value": "own"}]}, []),
        ({"args": ["--api_key=own"]}, []),
        ({"allowAnonymous": True}, []),
    ],
)
def test_keys_are_generated_unless_an_api_key_is_given(values, generated):
    assert list(generated_keys(render(values))) == [f"LORABAY_{kind}_KEY" for kind in generated]


def test_by_default_uploads_are_on_a_claim_that_every_pod_can_mount():
    one = render({})
    several = render({"replicas": 2})
    for objects, mode in [(one, "ReadWriteOnce"), (several, "ReadWriteMany")]:
        spec, container = pod(objects)
        assert "--adapter-registry=/registry" in container["args"]
        assert "--public-metrics" not in container["args"]
        volume = {"name": "registry", "persistentVolumeClaim": {"claimName": "demo"}}
        assert volume in spec["volumes"]
        assert access_modes(objects) == [mode]
    assert one["Deployment", "demo"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert several["Deployment", "demo"]["spec"]["strategy"] == {}
    custom = render({"args": ["--adapter-registry", "/mine"]})
    assert "--adapter-registry=/registry" not in pod(custom)[1]["args"]


def test_a_registry_in_s3_needs_no_claim_and_tenants_come_from_a_secret():
    objects = render(VALUES["s3"] | {"replicas": 1})
    assert ("PersistentVolumeClaim", "demo") not in objects
    assert objects["Deployment", "demo"]["spec"]["strategy"] == {}
    spec, container = pod(objects)
    assert "--adapter-registry=s3://registry/chart" in container["args"]
    items = [{"key": "list", "path": "tenants.json"}]
    assert spec["volumes"][-1]["secret"] == {"secretName": "customers", "items": items}
    assert "LORABAY_ADMIN_KEY" in generated_keys(objects)


def test_an_upgrade_keeps_the_claims_access_mode_or_says_why_it_cannot():
    with FakeCluster(render({"replicas": 2})) as cluster:
        assert access_modes(render({}, *cluster.flags)) == ["ReadWriteMany"]
    with FakeCluster(render({})) as cluster:
        arguments = ("template", "demo", "--namespace", "team", *cluster.flags)
        assert "replicas cannot share it" in helm(*arguments, values={"replicas": 2}).stderr


def test_without_the_registry_the_default_one_is_on_no_writable_volume():
    _, container = pod(render({"registry": {"enabled": False}}))
    [home] = [
        Path(variable["value"])
        for variable in container["env"]
        if variable["name"] == "XDG_DATA_HOME"
    ]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert not any(home.is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])


def test_the_gateway_routes_only_inference_requests_through_the_endpoint_picker(server):
    objects = render(VALUES["fleet"])
    route = objects["HTTPRoute", "demo-routes"]["spec"]
    assert route["parentRefs"] == [{"name": "gateway"}]

    def backend(path):
        """Returns the kind of backend for a path. An exact match wins over a prefix."""
        for wanted in ({"type": "Exact", "value": path}, {"type": "PathPrefix", "value": "/"}):
            for rule in route["rules"]:
                if {"path": wanted} in rule["matches"]:
                    references = rule.get("backendRefs", [])
                    assert all(
                        (reference["kind"], reference["name"]) in objects
                        for reference in references
                    )
                    return references[0]["kind"] if references else None
        raise AssertionError(f"no rule matches {path}")

    paths = server.http.get("/openapi.json").json()["paths"]
    backends = {path: backend(path) for path in paths}
    assert backends.pop("/metrics") is None
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings"):
        assert backends.pop(path) == "InferencePool"
    assert {"/v1/rerank", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"} < backends.keys()
    assert set(backends.values()) == {"Service"}


def test_the_inference_pool_connects_the_servers_to_the_endpoint_picker():
    objects = render(VALUES["fleet"])
    pool = objects["InferencePool", "demo"]
    [picker_port] = objects["Service", "demo-picker"]["spec"]["ports"]
    assert pool["apiVersion"] == "inference.networking.k8s.io/v1"
    assert selected_deployments(objects, pool["spec"].pop("selector")["matchLabels"]) == ["demo"]
    assert pool["spec"] == {
        "targetPorts": [{"number": pod(objects)[1]["ports"][0]["containerPort"]}],
        "endpointPickerRef": {
            "name": "demo-picker",
            "port": {"number": picker_port["port"]},
            "failureMode": "FailOpen",
        },
    }

    spec, picker = pod(objects, "demo-picker")
    assert {"--pool-name=demo", "--pool-namespace=team"} <= set(picker["args"])
    config = yaml.safe_load(picker["args"][-1])
    scorers = [plugin["pluginRef"] for plugin in config["schedulingProfiles"][0]["plugins"]]
    assert scorers == [plugin["type"] for plugin in config["plugins"]]
    assert "lora-affinity-scorer" in scorers
    [subject] = objects["RoleBinding", "demo-picker"]["subjects"]
    assert subject["name"] == spec["serviceAccountName"]
    assert ("ServiceAccount", subject["name"]) in objects


def test_istio_is_told_to_accept_the_pickers_certificate():
    objects = render(VALUES["fleet"])
    rule = objects["DestinationRule", "demo-picker"]
    assert rule["apiVersion"] == "networking.istio.io/v1"
    assert rule["spec"].pop("trafficPolicy") == {
        "tls": {"mode": "SIMPLE", "insecureSkipVerify": True}
    }
    service = objects["Service", rule["spec"]["host"]]
    assert rule["metadata"] == service["metadata"]
    # A cluster without Istio would refuse the rule, and without a picker it has no host.
    for pool in ({"enabled": True}, {"istio": True}):
        assert ("DestinationRule", "demo-picker") not in render({"inferencePool": pool})


def test_the_grace_period_covers_the_shutdown_and_the_registry_is_shared():
    objects = render(VALUES["fleet"])
    spec, container = pod(objects)
    _, delay = container["lifecycle"]["preStop"]["exec"]["command"]
    assert "--shutdown-timeout-s=120" in container["args"]
    assert spec["terminationGracePeriodSeconds"] > int(delay) + 120
    assert container["livenessProbe"]["httpGet"] != container["readinessProbe"]["httpGet"]
    assert spec["enableServiceLinks"] is False
    claim_name = spec["volumes"][-1]["persistentVolumeClaim"]["claimName"]
    claim = objects["PersistentVolumeClaim", claim_name]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]


def test_the_launcher_parses_the_flags_for_gpus():
    spec, container = pod(render(VALUES["gpu"]))
    assert {"--device=cuda", "--num-shard=2"} <= set(container["args"])
    assert container["resources"]["limits"] == {"cpu": 4, "memory": "16Gi", "nvidia.com/gpu": 2}
    assert spec["volumes"][-1]["emptyDir"]["medium"] == "Memory"
    # The flags before --help are parsed first.
    for extra, status in [((), 0), (("--dtype=int3",), 2)]:
        assert lorabay("serve", *container["args"], *extra, "--help").returncode == status


def local_command(container, directory):
    """Returns a container's flags and variables, with its volumes moved into `directory`."""
    assert container["command"] == ["lorabay", "serve"]
    flags = [flag for flag in container["args"] if not flag.startswith("--port=")]
    for path in (mount["mountPath"] for mount in container["volumeMounts"]):
        volume = directory / Path(path).name
        volume.mkdir()
        if path != "/tmp":  # which holds the model here
            flags = [re.sub(f"={path}(?=/|$)", f"={volume}", flag) for flag in flags]
    env = {
        variable["name"]: variable.get("value", f"secret-{variable['name']}")
        for variable in container["env"]
    }
    return flags, env


@pytest.mark.slow
def test_the_launcher_serves_with_the_pods_flags_keys_and_probes(launch, llama, adapter, tmp_path):
    _, container = pod(render(VALUES["fleet"] | {"model": str(llama), "hostname": "127.0.0.1"}))
    flags, env = local_command(container, tmp_path)
    server = launch(None, *flags, env=env)

    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    assert server.try_generate("a fox").status_code == 401
    adapter("adapters/sql")
    server.http.headers["Authorization"] = f"Bearer {env['LORABAY_ADMIN_KEY']}"
    assert server.load("sql", "./sql").is_success
    assert list((tmp_path / "registry").glob("*.json"))
    server.http.headers["Authorization"] = f"Bearer {env['LORABAY_API_KEY']}"
    assert server.try_generate("a fox", "sql").is_success
    del server.http.headers["Authorization"]  # The endpoint picker scrapes without a key.
    assert server.metric("vllm:lora_requests_info", running_lora_adapters="sql")
    assert server.stop() == 0


@pytest.mark.slow
def test_a_pods_tenants_follow_their_secret(launch, llama, adapter, tmp_path):
    values = {"model": str(llama), "hostname": "127.0.0.1", "tenants": VALUES["s3"]["tenants"]}
    _, container = pod(render(values))
    flags, env = local_command(container, tmp_path)
    volume = tmp_path / "tenants"

    def write_secret(key):
        """Replaces a link to a directory, as the kubelet does."""
        (volume / key).mkdir()
        (volume / key / "tenants.json").write_text(json.dumps([{"name": "acme", "key": key}]))
        (volume / "..next").symlink_to(key)
        (volume / "..next").rename(volume / "..data")

    write_secret("old-key")
    (volume / "tenants.json").symlink_to("..data/tenants.json")
    server = launch(None, *flags, env=env)
    assert server.with_key("old-key").upload("sql", adapter()).is_success
    write_secret("new-key")
    rotated = server.with_key("new-key")
    wait_until(lambda: rotated.try_generate("a fox", "sql").is_success, "the new key works")
