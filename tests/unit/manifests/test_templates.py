"""The example Nstance templates, as far as they can be judged without a shard. The userdata is not run."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from cnpg_nstance import names
from tests.harness.paths import ROOT

EXAMPLES = ROOT / "manifests" / "examples" / "nstance"
USERDATA = (EXAMPLES / "userdata.sh").read_text()
TERRAFORM = shutil.which("terraform") or shutil.which("tofu")

# What Nstance offers. It ignores an unknown key, and an unknown field fails every create.
TEMPLATE_KEYS = {"kind", "arch", "files", "args", "userdata", "size", "instance_type", "subnet_pool", "vars"}
AWS_ARGS = {"ImageId", "SecurityGroupIds", "IamInstanceProfile", "BlockDeviceMappings", "MetadataOptions"}
AWS_ARGS |= {"Ipv6AddressCount", "PrivateDnsNameOptions", "TagSpecifications"}
PROXMOX_ARGS = {"StoragePool", "TemplateName", "TemplateVMID", "Cores", "Memory", "DiskSize", "Bridge"}
PROXMOX_ARGS |= {"VLANTag", "Pool", "StartOnBoot"}
FIELDS = {
    *(f".Instance.{each}" for each in ("ID", "Kind", "Arch", "Type")),
    *(f".Server.{each}" for each in ("Shard", "RegistrationAddr", "AgentAddr", "OperatorAddr")),
    *(f".Provider.{each}" for each in ("Kind", "Region", "Zone")),
    *(".Cluster.ID", ".Cluster.CACert", ".Nonce"),
}
MODULE_IMAGES = {".Image.debian_13_arm64", ".Image.debian_13_amd64"}

# Those that every VM gets, a shard's own replacement too.
PLUGIN_VARIABLES = {names.TAINT_VARIABLE, names.NAMESPACE_VARIABLE, names.CLUSTER_VARIABLE}
ACTION = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)


def shard_config(cloud):
    return json.loads(re.sub(r"(?m)^\s*//.*", "", (EXAMPLES / f"{cloud}.jsonc").read_text()))


def merged(cloud, name="postgres"):
    """With the shard's defaults under it."""
    config = shard_config(cloud)
    defaults, template = config.get("defaults", {}), config["templates"][name]
    layered = {key: defaults.get(key, {}) | template.get(key, {}) for key in ("args", "vars")}
    return defaults | template | layered


def fields_in(text):
    assert "{{" not in ACTION.sub("", text), "an action is not closed"
    return {action.strip() for action in ACTION.findall(text)}


def variables(found):
    return {f".Vars.{name}" for name in found}


def position(command):
    """Of the one line of the userdata that holds it, comments aside."""
    [found] = (n for n, line in enumerate(USERDATA.splitlines()) if command in line and line[:1] != "#")
    return found


every_template = pytest.mark.parametrize(
    ("cloud", "name"),
    [(cloud, name) for cloud in ("aws", "proxmox") for name in shard_config(cloud)["templates"]],
)


@every_template
def test_a_shard_takes_the_template_for_a_dynamic_group(cloud, name):
    config, template = shard_config(cloud), merged(cloud, name)
    assert set(template) <= TEMPLATE_KEYS
    assert re.fullmatch("[a-z]{3}", template["kind"])
    assert template["arch"] in ("amd64", "arm64")
    assert template["userdata"]["content"]
    assert config["shard"]["subnet_pools"][template["subnet_pool"]]
    assert all(isinstance(value, str) for value in template["vars"].values())
    assert config["certificates"]["agent"]["ttl"] > 365 * 24


@every_template
def test_it_reads_only_what_nstance_the_plugin_or_the_template_sets(cloud, name):
    template = merged(cloud, name)
    used = fields_in(USERDATA) | fields_in(json.dumps(template["args"], indent=1))
    assert used - FIELDS - variables(PLUGIN_VARIABLES) == variables(template["vars"])


def test_the_aws_template_needs_no_static_group():
    template = merged("aws")
    args = template["args"]
    assert {"ImageId", "SecurityGroupIds", "IamInstanceProfile"} <= set(args) <= AWS_ARGS
    [tagging] = args["TagSpecifications"]
    assert fields_in(json.dumps(tagging, indent=1)) == variables(PLUGIN_VARIABLES - {names.TAINT_VARIABLE})
    [stanza] = yaml.safe_load((EXAMPLES.parent / "cluster.yaml").read_text())["spec"]["plugins"]
    assert stanza["parameters"] == {"template": "postgres", "instanceType": template["instance_type"]}


def test_each_proxmox_size_is_a_whole_template():
    sizes = [merged("proxmox", name)["args"] for name in shard_config("proxmox")["templates"]]
    for args in sizes:
        assert {"StoragePool", "Bridge"} <= set(args) <= PROXMOX_ARGS
        assert len({"TemplateName", "TemplateVMID"} & set(args)) == 1
        # Nstance passes over a value of another type in silence.
        assert [type(args[key]) for key in ("Cores", "Memory", "DiskSize")] == [int, int, str]
    assert len({(args["Cores"], args["Memory"]) for args in sizes}) == 2


def test_the_terraform_input_reads_only_what_is_set():
    text = re.sub(r"(?m)^\s*#.*", "", (EXAMPLES / "aws.tf").read_text())
    assert fields_in(text) <= MODULE_IMAGES | variables(PLUGIN_VARIABLES)
    template = merged("aws")
    assert {*template["args"], *template["vars"]} <= set(re.findall(r"(\w+) +=", text))


@pytest.mark.skipif(not TERRAFORM, reason="needs terraform or tofu")
def test_the_terraform_input_is_the_aws_template(tmp_path):
    for file in ("aws.tf", "userdata.sh"):
        shutil.copy(EXAMPLES / file, tmp_path)
    result = subprocess.run(
        [TERRAFORM, "console", "-var=join_token=FILL_IN"],
        input="nonsensitive(jsonencode(local.postgres_template))",
        cwd=tmp_path,
        # It has no provider to fetch, and must not ask for news of itself.
        env={"HOME": str(tmp_path), "PATH": os.environ["PATH"], "CHECKPOINT_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    expected = merged("aws") | {"userdata": {"content": USERDATA}}
    expected["args"]["ImageId"] = f"{{{{ .Image.debian_13_{expected['arch']} }}}}"
    del expected["subnet_pool"]
    assert json.loads(json.loads(result.stdout).replace("$${", "${")) == expected


@pytest.mark.parametrize("value", ["", "a._:/=,@+-", "two\nlines"])
def test_the_userdata_is_valid_shell(value):
    result = subprocess.run(["bash", "-n"], input=ACTION.sub(value, USERDATA), capture_output=True, text=True)
    # A here-document without its end is only a warning.
    assert (result.returncode, result.stderr) == (0, "")


def test_cloud_init_takes_the_userdata():
    assert USERDATA.startswith("#!/bin/bash\n")
    # EC2 takes 16 KiB, of which the nonce and the CA need up to two.
    assert len(USERDATA.encode()) < 14 * 1024


def test_the_agent_starts_first_and_the_image_is_there_before_the_join():
    identity = (
        "'{{ .Nonce }}' >$home/identity/nonce.jwt",
        "'{{ .Cluster.CACert }}' >$home/identity/ca.crt",
        "NSTANCE_INSTANCE_ID={{ .Instance.ID }}",
        "NSTANCE_SERVER_REGISTRATION_ADDR={{ .Server.RegistrationAddr }}",
        "NSTANCE_SERVER_AGENT_ADDR={{ .Server.AgentAddr }}",
        "NSTANCE_REPORT_INTERVAL={{ .Vars.REPORT_INTERVAL }}",
    )
    steps = ("enable --now nstance-agent", "apt_get update", 'pull "$image"', "kubeadm join")
    order = [max(map(position, identity)), *map(position, steps)]
    assert order == sorted(order)


def test_no_download_depends_on_a_signing_key_or_on_what_is_latest():
    urls = re.findall(r'"(https://[^"]+)"', USERDATA)
    assert len(urls) == USERDATA.count("https://") == 3
    assert all(re.search(r"/(v\$version|v\$kubernetes|\$tools)/", url) for url in urls)


def test_the_node_has_the_name_the_taint_and_the_zone_that_the_plugin_needs():
    position("--node-name '{{ .Instance.ID }}'")
    for flag in (
        f"--register-with-taints={{{{ .Vars.{names.TAINT_VARIABLE} }}}}",
        "topology.kubernetes.io/zone={{ .Provider.Zone }}",
    ):
        assert position(flag) < position("KUBELET_EXTRA_ARGS=") < position("kubeadm join")
    assert position("  aws)") < position("--provider-id") < position("  proxmox)")


def test_the_page_explains_every_file_and_variable():
    page = (ROOT / "docs" / "templates.md").read_text()
    files = {each.name for each in EXAMPLES.iterdir()}
    assert {*files, *merged("aws")["vars"], *PLUGIN_VARIABLES} <= set(re.findall(r"`([^`\n]+)`", page))
