"""The deployment recipes in the docs."""

import re
from pathlib import Path

import yaml

PAGE = (Path(__file__).parents[2] / "docs/deploy.md").read_text()


def test_both_recipes_give_ranks_enough_shared_memory():
    assert "--shm-size 2g" in re.search(r"docker run(?s:.*?)```", PAGE)[0]
    deployment, _ = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    pod = deployment["spec"]["template"]["spec"]
    mounted = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume["emptyDir"] for volume in pod["volumes"]}
    assert volumes[mounted["/dev/shm"]] == {"medium": "Memory", "sizeLimit": "2Gi"}
