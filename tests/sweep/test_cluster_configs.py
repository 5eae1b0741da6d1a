import json

import pytest
import yaml
from ray.autoscaler._private.aws.config import bootstrap_aws
from ray.autoscaler._private.util import prepare_config, validate_config

from gamrl_ray.sweep.on_ray.capacity import slots_on, startable_nodes
from tests.support.toy import ROOT


def config_of(name, **edits):
    text = (ROOT / name).read_text()
    for placeholder, value in edits.items():
        text = text.replace(f"{placeholder}-EDIT", value)
    return prepare_config(yaml.safe_load(text))


@pytest.mark.parametrize("name", ["cluster.yaml", "clusters/own-machines.yaml"])
def test_a_config_passes_rays_schema_and_keeps_its_token(name):
    config = config_of(name)
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    for commands in (config["head_start_ray_commands"], config["worker_start_ray_commands"]):
        assert "RAY_AUTH_MODE=token ray start" in commands[-1]
    assert "0.0.0.0" not in json.dumps(config) and "ray-wheels" not in json.dumps(config)


def test_slots_count_the_gpus_that_the_autoscaler_can_start():
    nodes = startable_nodes(config_of("cluster.yaml"))
    totals = {share: sum(slots_on(node, share) for node in nodes) for share in (1, 0.4, 0.25, 0.1)}
    assert totals == {1: 8, 0.4: 16, 0.25: 32, 0.1: 32}


def test_it_bootstraps_with_no_open_port_and_no_broad_role(aws):
    stacks, ec2, iam = (aws.client(name) for name in ("cloudformation", "ec2", "iam"))
    stacks.create_stack(
        StackName="gamrl-ray",
        TemplateBody=(ROOT / "clusters/aws-stack.yaml").read_text(),
        Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": "203.0.113.7/32"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    group, bucket = (x["OutputValue"] for x in stacks.describe_stacks()["Stacks"][0]["Outputs"])
    image = ec2.describe_images()["Images"][0]["ImageId"]
    config = bootstrap_aws(config_of("cluster.yaml", sg=group, ami=image))

    for kind in config["available_node_types"].values():
        # Ray's schema does not look inside node_config, but botocore's does.
        node = dict(kind["node_config"], MinCount=1, MaxCount=1)
        node["SubnetId"] = node.pop("SubnetIds")[0]
        (instance,) = ec2.run_instances(**node)["Instances"]
        assert [each["GroupId"] for each in instance["SecurityGroups"]] == [group]
    rules = ec2.describe_security_groups(GroupIds=[group])["SecurityGroups"][0]["IpPermissions"]
    assert [x["CidrIp"] for rule in rules for x in rule["IpRanges"]] == ["203.0.113.7/32"]
    (role,) = iam.list_roles()["Roles"]
    assert not iam.list_attached_role_policies(RoleName=role["RoleName"])["AttachedPolicies"]
    rights = iam.get_role_policy(RoleName=role["RoleName"], PolicyName="mirror")["PolicyDocument"]
    own, statements = f"arn:aws:s3:::{bucket}", yaml.safe_load(str(rights))["Statement"]
    assert [each["Resource"] for each in statements] == [own, f"{own}/*"]
