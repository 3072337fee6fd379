"""`python -m rallier.pipeline`: measures a model, or runs it in stages, from files."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from onnxruntime import OrtValue
from tqdm import tqdm

from .._errors import GangError
from .._gang import Gang
from . import Runner, measure, split
from ._session import Values


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(
        prog="python -m rallier.pipeline",
        description="A batch is an .npz file with an array for each of the model's inputs.",
    )
    commands = main.add_subparsers(required=True)

    command = commands.add_parser("run", help="run a model with a stage on each rank")
    command.add_argument("model", type=Path, help="an ONNX file, or the folder of a split")
    command.add_argument("inputs", type=Path, nargs="+", help="batches, or folders of them")
    command.add_argument("--out", type=Path, required=True, help="the folder for the results")
    command.add_argument("--resume", action="store_true", help="skip batches that have a result")
    command.set_defaults(command=run)

    command = commands.add_parser("measure", help="measure a model for `rallier split`")
    command.add_argument("model", type=Path, help="an ONNX file")
    command.add_argument("example", type=Path, help="a typical batch")
    command.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    command.add_argument("--threads", type=int, default=1, help="a stage's threads (default: 1)")
    command.set_defaults(command=write_measurements)
    return main


def load(path: Path) -> Values:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not an .npz file; write it with numpy.savez")
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: {error}") from None


def save(path: Path, values: Values) -> None:
    """Writes a new file whole. `numpy.savez` would take some outputs' names for its options."""
    with tempfile.TemporaryDirectory(prefix=".rallier-", dir=path.parent) as scratch:
        with zipfile.ZipFile(partial := Path(scratch, path.name), "w") as archive:
            for name, value in values.items():
                if not isinstance(value, np.ndarray):
                    kind = value.data_type() if isinstance(value, OrtValue) else "sequence or map"
                    raise TypeError(f"the output {name!r} is a {kind}, which .npz cannot hold")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, value.astype(str) if value.dtype == object else value)
        refuse_existing(path)
        partial.rename(path)


def refuse_existing(path: Path, advice: str = "") -> None:
    if os.path.lexists(path):
        raise ValueError(f"{path} exists; move it away, or choose another --out{advice}")


def write_measurements(arguments: argparse.Namespace) -> None:
    refuse_existing(arguments.out)
    measurements = measure(arguments.model, load(arguments.example), threads=arguments.threads)
    with arguments.out.open("x") as file:
        print(json.dumps(measurements, indent=2), file=file)


def batch_files(inputs: list[Path]) -> list[Path]:
    files: dict[str, Path] = {}
    for given in inputs:
        found = sorted(given.glob("[!.]*.npz")) if given.is_dir() else [given]
        if not found or not given.exists():
            raise ValueError(f"{given} is neither an .npz file nor a folder with any")
        for path in found:
            if path.name in files:
                raise ValueError(f"{files[path.name]} and {path} would have the same result file")
            files[path.name] = path
    return list(files.values())


def still_to_do(names: list[str], out: Path, resume: bool) -> list[str]:
    """A result's file appears only when it is whole, so one that is there is finished."""
    left = [name for name in names if not (resume and (out / name).is_file())]
    for name in left:
        refuse_existing(out / name, "" if resume else ", or skip finished batches with --resume")
    if skipped := len(names) - len(left):
        print(f"Skipping {skipped} of {len(names)} batches, which have results", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    return left


def run(arguments: argparse.Namespace) -> None:
    with Gang.from_env() as gang, tempfile.TemporaryDirectory(prefix="rallier-") as scratch:
        is_first, is_last = gang.rank == 0, gang.rank == gang.size - 1
        paths = {path.name: path for path in batch_files(arguments.inputs)} if is_first else {}
        names = gang.broadcast_objects(list(paths))
        if is_last:
            names = still_to_do(names, arguments.out, arguments.resume)
        if not (names := gang.broadcast_objects(names, gang.size - 1)):
            return
        files = [paths[name] for name in names] if is_first else []

        stages = arguments.model
        if not stages.is_dir():
            # Each rank makes the same split, so the hosts need no shared folder.
            stages = Path(scratch)
            measured = measure(arguments.model, load(files[0])) if is_first else None
            split(arguments.model, gang.size, stages, measurements=gang.broadcast_objects(measured))
        runner = Runner(stages, gang)
        saved = 0
        try:
            results = runner.stream(map(load, files))
            if is_last:
                print(runner.plan, flush=True)
                for values in tqdm(results, total=len(names), unit="batch", mininterval=0.5):
                    save(arguments.out / names[saved], values)
                    saved += 1
        except GangError:
            if is_last and saved < len(names):
                print(
                    f"rallier.pipeline: stopped at {names[saved]}; the earlier batches have their "
                    f"results in {arguments.out}, and --resume goes on from here",
                    file=sys.stderr,
                    flush=True,
                )
            # A launcher ends the job when one rank exits, perhaps before that is said.
            with contextlib.suppress(GangError):
                gang.barrier(timeout=5)
            raise


def main() -> int:
    arguments = parser().parse_args()
    try:
        arguments.command(arguments)
    except Exception as error:  # noqa: BLE001 - onnxruntime's errors have no common class
        print(f"rallier.pipeline: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
