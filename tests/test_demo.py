import json
import os
import subprocess

from servers import serving

from foe_service.demo.specialists import digits


def test_the_demo_prints_a_table_and_a_curl_line_that_works(tmp_path):
    stdout, scratch = tmp_path / "stdout", tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch), "no_proxy": "*"}
    with stdout.open("w") as file, serving("demo", stdout=file, env=environment, cwd=scratch):
        lines = stdout.read_text().splitlines()
        (curl,) = (line for line in lines if line.startswith("curl "))
        reply = subprocess.run(curl, shell=True, env=environment, capture_output=True, check=True)

    def accuracy(policy):
        (line,) = (line for line in lines if line.startswith(policy))
        return float(line.partition("%")[0].split()[-1])

    assert json.loads(reply.stdout)["output"] == str(digits()[3][0])
    assert accuracy("default policy") > accuracy("best single expert")
    assert not list(scratch.glob("foe-demo-*"))
