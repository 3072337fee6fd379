"""`Runner` in real processes. Each function named `ranks_*` is the program of a job."""

import contextlib
import gc
import itertools
import shutil
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import rallier
from rallier import pipeline
from stages import RALLIER, X, run, save, session, split

# `a` skips a stage and is an output too, and stage 2 reads an input and has a default.
MODEL = """g (float[n,4] x, int64[1] k, float[1] unused, float[1] w = {2})
    => (float[n,4] a, float[?,?] y) {
    a = Neg(x)
    b = NonZero(a)
    c = Gather(b, k)
    d = Cast<to = 1>(c)
    e = ReduceMax<keepdims = 0>(a)
    f = Mul(e, w)
    y = Add(d, f) }"""


def launch(ranks, *arguments):
    command = [RALLIER, "run", "-n", str(ranks), "--", sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=False, capture_output=True, text=True, timeout=120)


def job(ranks, program, folder):
    done = launch(ranks, __file__, program.__name__, folder)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def folder(tmp_path):
    split(
        save(tmp_path, MODEL),
        tmp_path / "out",
        3,
        "--label=b=1",
        "--label=c=2",
        "--label=e=2",
        "--label=f=2",
    )
    return tmp_path


def batch(rows):
    x = np.random.default_rng(rows).integers(-1, 2, (rows, 4)).astype(np.float32)
    return {"x": x, "k": np.array([rows % 2]), "unused": np.float32([0])}


def assert_outputs(folder, found, inputs):
    whole = session(folder / "model.onnx")
    expected = dict(zip("ay", whole.run(None, inputs), strict=True))
    np.testing.assert_equal(found, expected)
    assert [found[name].shape for name in "ay"] == [expected[name].shape for name in "ay"]


def ranks_stream(gang, folder):
    runner, is_last = pipeline.Runner(folder / "out", gang), gang.rank == gang.size - 1
    overridden = batch(2) | {"w": np.float32([5])}
    result = runner.run(overridden if gang.rank == 0 else None)
    if is_last:
        assert_outputs(folder, result, overridden)
    else:
        assert result is None

    swapped = {name: v.astype(v.dtype.newbyteorder()) for name, v in batch(3).items()}
    if (result := runner.run(swapped)) is not None:
        assert_outputs(folder, result, batch(3))

    sizes = [0, 1, 50_000, *range(2, 30), 80_000]

    def refilled():
        k = np.zeros(1, np.int64)
        for rows in sizes:
            k[:] = rows % 2
            yield batch(rows) | {"k": k}

    results = list(runner.stream(refilled()))
    for rows, result in zip(sizes if is_last else [], results, strict=True):
        assert_outputs(folder, result, batch(rows))
    assert list(runner.stream([])) == []


def test_a_stream_gives_the_whole_models_outputs(folder):
    job(3, ranks_stream, folder)


def test_one_rank_runs_a_split_of_one_stage(tmp_path):
    split(save(tmp_path, MODEL), tmp_path / "out", 1)
    job(1, ranks_stream, tmp_path)


def ranks_read_ahead(gang, folder):
    runner, read = pipeline.Runner(folder / "out", gang, in_flight=4), []

    def endless():
        for number in itertools.count(1):
            read.append(number)
            if number == 4:
                gang.send(np.zeros(1), 2)
            yield batch(number)

    results = runner.stream(endless())
    if gang.rank == 2:
        # The first stage works ahead, though no result has been taken.
        gang.recv(np.zeros(1), 0)
        with pytest.raises(ValueError, match="unfinished"):
            runner.run()
        for rows in range(1, 11):
            assert_outputs(folder, next(results), batch(rows))
        results.close()
    # The tenth result was the last to be taken, and three more batches were under way.
    assert len(read) == (13 if gang.rank == 0 else 0)
    assert (runner.run(batch(1)) is None) == (gang.rank < 2)

    named = runner.stream(map(batch, itertools.count()))
    for _ in named:
        break
    gang.barrier(timeout=30)
    if gang.rank == 2:
        with pytest.raises(ValueError, match="a loop over it was left"):
            list(named)
    assert (runner.run(batch(1)) is None) == (gang.rank < 2)


def test_a_stream_reads_a_bounded_way_ahead_and_can_be_left(folder):
    job(3, ranks_read_ahead, folder)


def ranks_fail(gang, folder):
    def fails(words, action):
        with pytest.raises(rallier.GangError, match=words) as caught:
            action()
        gang.barrier()
        return caught.value

    def runner(name="out", **options):
        return pipeline.Runner(folder / name, gang, **options)

    def broken_source():
        yield batch(1)
        raise KeyError("no such shard")

    failed, bad = runner(), batch(3) | {"k": np.array([7])}
    words = "(?s)stage 2 failed on batch 2: .*Gather.*out of data bounds"
    error = fails(
        words, lambda: list(failed.stream([batch(1), batch(2), bad, *map(batch, range(40))]))
    )
    assert error.rank == 2
    fails(words, lambda: failed.run(batch(1)))
    fails(
        "stage 0 failed on batch 1: 'no such shard'",
        lambda: list(runner().stream(broken_source())),
    )
    fails("the input 'k' is missing", lambda: runner().run({"x": X}))
    fails("the model has no input 'W'", lambda: runner().run(batch(1) | {"W": X}))

    def on_rank_1(name):
        return name if gang.rank == 1 else "out"

    fails("stage 1 failed while loading: .*No such file", lambda: runner(on_rank_1("absent")))
    fails("stage 1 failed while loading: .*the splits differ", lambda: runner(on_rank_1("other")))
    fails("stage 1 failed while loading: in_flight", lambda: runner(in_flight=abs(gang.rank - 1)))
    fails("stage1.onnx is not the file that plan.json lists", lambda: runner("edited"))
    runner("edited", verify=False).run(batch(1))

    gc.disable()
    alive = weakref.ref(failed := runner())
    with contextlib.suppress(rallier.GangError):
        failed.run(bad)
    failed = None
    assert alive() is None, "a runner that has failed holds its stage until a collection"


def test_a_failure_reaches_every_rank_with_its_stage(folder):
    other = save(folder / "source", MODEL.replace("w = {2}", "w = {3}"))
    split(other, folder / "other", 3, "--label=b=1", "--label=c=2", "--label=e=2", "--label=f=2")
    shutil.copytree(folder / "out", folder / "edited")
    with open(folder / "edited/stage1.onnx", "ab") as file:
        file.write(b"\x32\x04note")
    job(3, ranks_fail, folder)


def ranks_deliver(gang, folder):
    def good(k=0):
        return {"x": X + k, "i": np.array([0]), "j": np.array([0]), "k": np.array([0])}

    def source(faults):
        for number in range(12):
            if faults.get(number) == "source":
                raise OSError("disk")
            yield good(number) | ({faults[number]: np.array([9])} if number in faults else {})

    for faults, stage in [
        ({5: "source"}, 0),
        ({5: "unknown"}, 0),
        ({5: "i"}, 0),
        ({5: "j"}, 1),
        ({5: "k"}, 2),
        ({5: "j", 6: "source"}, 1),
        ({0: "j"}, 1),
    ]:
        runner, found, first = pipeline.Runner(folder / "out", gang, in_flight=12), [], min(faults)
        with pytest.raises(rallier.GangError, match=f"stage {stage} failed on batch {first}:"):
            for outputs in runner.stream(source(faults)):
                found.append(outputs["y"])
                # The earlier stages get ahead.
                time.sleep(0.02)
        expected = [X[:1] + number for number in range(first)]
        np.testing.assert_equal(found, expected if gang.rank == 2 else [])


def test_the_batches_before_a_failure_are_delivered(tmp_path):
    text = """g (float[n,4] x, int64[1] i, int64[1] j, int64[1] k) => (float[1,4] y) {
        a = Gather(x, i) b = Gather(a, j) y = Gather(b, k) }"""
    split(save(tmp_path, text), tmp_path / "out", 3, "--label=b=1", "--label=y=2")
    job(3, ranks_deliver, tmp_path)


def ranks_compare(gang, folder):
    result = pipeline.Runner(folder / "out", gang).run({"x": X})
    if result is not None:
        expected = run(session(folder / "model.onnx"), {"x": X})
        np.testing.assert_equal(result, expected)
        assert list(result) == list(expected)


@pytest.mark.parametrize(
    "types",
    [
        [8, 9, 10, 13],
        [16, 17, 22, 9],
    ],
    ids=["strings and others of numpy", "bfloat16 float8 and int4"],
)
def test_edges_of_every_type(tmp_path, types):
    there = " ".join(f"a{t} = Cast<to = {t}>(x)" for t in types)
    back = " ".join(f"b{t} = Cast<to = 1>(a{t})" for t in types)
    results = ", ".join(f"float[n,4] b{t}" for t in types)
    early = "list = SplitToSequence(x)" if 8 in types else "list = Neg(x)"
    kind = "seq(float[1,4])" if 8 in types else "float[n,4]"
    text = f"g (float[n,4] x) => ({results}, {kind} list) {{ {early} {there} {back} }}"
    plan = split(save(tmp_path, text, opset=21, ir=10), tmp_path / "out", 2, "--label=b=1")
    assert len(plan["edges"]) == len(types)
    picture = (tmp_path / "out/plan.svg").read_text()
    assert ("string[" if 8 in types else "i4[") in picture and "onnx(" not in picture
    job(2, ranks_compare, tmp_path)


def test_the_command_runs_a_model_or_its_stages_from_files(folder):
    (folder / "in").mkdir()
    for rows in (1, 2, 3):
        np.savez(folder / f"in/{rows}.npz", **batch(rows))

    def command(ranks, model, out, *options):
        arguments = [folder / model, folder / "in", "--out", folder / out, *options]
        return launch(ranks, "-m", "rallier.pipeline", "run", *arguments)

    for ranks, model, out in [(2, "model.onnx", "measured"), (3, "out", "given")]:
        done = command(ranks, model, out)
        assert done.returncode == 0 and "3/3" in done.stderr, done.stderr
        assert ("Costs are measured" in done.stdout) == (model == "model.onnx")
        assert sorted(path.name for path in (folder / out).iterdir()) == ["1.npz", "2.npz", "3.npz"]
        for rows in (1, 2, 3):
            assert_outputs(folder, dict(np.load(folder / out / f"{rows}.npz")), batch(rows))
    assert "1.npz exists" in command(3, "out", "in").stderr
    assert "the plan has 3 stages, but the gang 2 ranks" in command(2, "out", "none").stderr

    (folder / "in/3.npz").write_text("damaged")
    stopped = command(3, "out", "resumed")
    assert stopped.returncode != 0 and "stopped at 3.npz" in stopped.stderr, stopped.stderr
    np.savez(folder / "in/3.npz", **batch(3))
    assert "Skipping 2 of 3" in command(3, "out", "resumed", "--resume").stdout
    for rows in (1, 2, 3):
        assert_outputs(folder, dict(np.load(folder / f"resumed/{rows}.npz")), batch(rows))


if __name__ == "__main__":
    with rallier.Gang.from_env() as world:
        globals()[sys.argv[1]](world, Path(sys.argv[2]))


def test_a_stage_on_the_cpu_keeps_the_faster_normalisation(tmp_path):
    text = """g (float[n,m,4] x, float[n,m,4] z) => (float[n,m,4] y) <float[4] w = {1, 2, 3, 4}> {
        a = Add(x, z) y = LayerNormalization(a, w, w) }"""
    split(save(tmp_path, text), tmp_path / "out", 1)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")

    def operators():
        return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]

    onnxruntime.InferenceSession(tmp_path / "out/stage0.onnx", options)
    assert operators() == ["SkipLayerNormalization"]
    pipeline.Runner(tmp_path / "out", rallier.Gang.fake(0, 1), options=options)
    assert operators() == ["Add", "LayerNormalization"]
