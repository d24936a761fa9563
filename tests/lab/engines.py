"""Real workflow engines. Each runs one task in each of some images, and returns the file /mark that it found there."""

import json
from pathlib import Path

from tests.lab.tools import ENGINES, missing

SNAKEFILE_RULE = """
rule task_{number}:
    output: "{number}.txt"
    container: "docker://{image}"
    shell: "cat /mark > {{output}}"
"""
WDL = """\
version 1.0
task read_mark {{
    input {{ String image }}
    command <<< cat /mark >>>
    runtime {{ docker: image }}
    output {{ File mark = stdout() }}
}}
workflow marks {{
    scatter (image in {images}) {{ call read_mark {{ input: image = image }} }}
    output {{ Array[File] marks = read_mark.mark }}
}}
"""


def program(name):
    return ENGINES / "bin" / name if (ENGINES / ".complete").exists() else missing(f"{name} is not installed")


def snakefile(images):
    outputs = [f"{number}.txt" for number in range(len(images))]
    rules = (SNAKEFILE_RULE.format(number=number, image=image) for number, image in enumerate(images))
    return f"rule all:\n    input: {outputs}\n{''.join(rules)}"


def snakemake(person, work, images):
    person.write(work / "Snakefile", snakefile(images))
    person.call(program("snakemake"), "--sdm", "apptainer", "--cores", "1", cwd=work)
    return [(work / f"{number}.txt").read_text() for number in range(len(images))]


def cwltool(person, work, images):
    def step(number, image):
        tool = {
            "class": "CommandLineTool",
            "requirements": {"DockerRequirement": {"dockerPull": image}},
            "baseCommand": ["cat", "/mark"],
            "inputs": {},
            "stdout": f"{number}.txt",
            "outputs": {"mark": "stdout"},
        }
        return {"run": tool, "in": {}, "out": ["mark"]}

    steps = {f"task{number}": step(number, image) for number, image in enumerate(images)}
    outputs = {f"of_{name}": {"type": "File", "outputSource": f"{name}/mark"} for name in steps}
    workflow = {"cwlVersion": "v1.2", "class": "Workflow", "inputs": {}, "outputs": outputs, "steps": steps}
    person.write(work / "marks.cwl", json.dumps(workflow))
    cache = {"CWL_SINGULARITY_CACHE": person.folder(work / "images")}
    person.call(program("cwltool"), "--singularity", "marks.cwl", cwd=work, env=cache)
    return [(work / f"{number}.txt").read_text() for number in range(len(images))]


def miniwdl(person, work, images):
    person.write(work / "marks.wdl", WDL.format(images=json.dumps(images)))
    settings = {
        "MINIWDL__SCHEDULER__CONTAINER_BACKEND": "singularity",
        "MINIWDL__SINGULARITY__IMAGE_CACHE": person.folder(work / "images"),
    }
    done = person.call(program("miniwdl"), "run", "marks.wdl", cwd=work, env=settings)
    return [Path(path).read_text() for path in json.loads(done.stdout)["outputs"]["marks.marks"]]


ENGINE_RUNS = {"cwltool": cwltool, "miniwdl": miniwdl, "snakemake": snakemake}
