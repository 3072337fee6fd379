"""Runs every Rust and Python block of the manual. Rust that has no `main`, or needs a GPU, is only compiled."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

ROOT, BUILT = Path(__file__).parents[2], Path(os.environ["BUILT"])
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        text = page.read_text()
        for found in re.finditer(r"^```(\w*).*\n((?:.*\n)*?)```$", text, re.MULTILINE):
            place = f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}"
            assert found[1], f"the block at {place} names no language"
            if found[1] == language:
                yield pytest.param(found[2], id=place)


def run(*command, **options):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=200, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def launch(flags, *command, **options):
    run(BUILT / "rallier", "run", *flags.split(), "--", *command, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The examples share it, so that one can run the stages that another wrote."""
    folder, width = tmp_path_factory.mktemp("manual"), 8
    names = ["input_ids", "attention_mask", "token_type_ids"]
    inputs = [
        helper.make_tensor_value_info(n, TensorProto.INT64, ["batch", "words"]) for n in names
    ]
    shape = ["batch", "words", width]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, shape)
    nodes = [
        helper.make_node("Mul", names[:2], ["masked"], "mask"),
        helper.make_node("Add", ["masked", names[2]], ["ids"], "add"),
        helper.make_node("Gather", ["table", "ids"], ["embedded"], "embed"),
        helper.make_node("MatMul", ["embedded", "weight"], [output.name], "project"),
    ]
    weights = [
        numpy_helper.from_array(np.ones((rows, width), np.float32), name)
        for name, rows in [("table", 30_000), ("weight", width)]
    ]
    graph = helper.make_graph(nodes, "encoder", inputs, [output], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("code", blocks("rust"))
def test_rust(code, tmp_path):
    (tmp_path / "example.rs").write_text(code)
    kind = "bin" if "fn main()" in code else "lib"
    crates = [f"--extern={name}={BUILT}/lib{name}.rlib" for name in ("rallier", "rallier_core")]
    flags = [
        "--edition=2024",
        f"--crate-type={kind}",
        "-Dwarnings",
        "-Adead_code",
        f"-L{BUILT}/deps",
    ]
    run("rustc", *flags, *crates, "--out-dir", tmp_path, tmp_path / "example.rs")
    program = tmp_path / "example"
    if kind == "lib":
        return
    if "Launch::" in code:
        run(program)
    elif "Member::from_env" in code:  # a server program, beside a client
        client = "from rallier import params; params.connect().close()"
        variables = {"RALLIER_SERVER_ADDR": "127.0.0.1:29600", "RALLIER_SECRET": "manual"}
        variables |= os.environ | {"RALLIER_SERVERS": "1", "RALLIER_CLIENTS": "1"}
        with subprocess.Popen([sys.executable, "-c", client], env=variables) as client:
            run(program, env=variables | {"RALLIER_ROLE": "server"})
        assert client.returncode == 0
    else:
        launch("-n 3" + " --servers 1" * ("Client::from_env" in code), program)


def program(code):
    """A fragment is given the client or the gang that it uses without making."""
    lines = ["import rallier\nfrom rallier import params\nfrom context import *"] * (
        "import numpy" not in code
    ) + [code]
    for name, join in [("client", "params.connect()"), ("gang", "rallier.Gang.from_env()")]:
        if re.search(rf"(?<![.\w]){name}\.", code) and not re.search(
            rf"as {name}|{name}(?: =|:)", code
        ):
            lines = [*lines[:-1], f"{name} = {join}", code, f"{name}.close()"]
    return "\n".join(lines)


def test_the_python_examples_pass_mypy(tmp_path):
    for block in blocks("python"):
        (tmp_path / f"{re.sub(r'\W', '_', block.id)}.py").write_text(program(*block.values))
    # Reading these packages' own types would take minutes.
    skipped = "torch.*,onnx.*,onnxruntime.*,transformers.*,pytest.*,_pytest.*"
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nignore_missing_imports = True\ncheck_untyped_defs = True\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    variables = os.environ | {"MYPYPATH": str(Path(__file__).parent)}
    run(os.environ["MYPY"], "--python-executable", sys.executable, ".", cwd=tmp_path, env=variables)


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, folder, tmp_path):
    (tmp_path / "example.py").write_text(program(code))
    clients = re.search(r"qu(?:orum|ota)=(\d+)", code)
    flags = f"-n {clients[1] if clients else 1 if re.search(r'pipeline.split|spawn', code) else 2}"
    variables = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{Path(__file__).parent}"}
    if "client" in code:
        flags += " --servers 1"
    if "FederatedModel" in code:  # the next example loads this
        flags += " --checkpoint-dir checkpoints"
    launch(flags, sys.executable, tmp_path / "example.py", cwd=folder, env=os.environ | variables)
