"""Runs a function on several ranks of this host, through the launcher."""

import contextlib
import importlib.machinery
import inspect
import io
import marshal
import operator
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar, overload

from ._errors import GangError
from ._gang import Gang

T = TypeVar("T")
_MOST_RANKS = 65_536
# Whether this process is a rank that is importing its function's module.
_is_loading = False


@overload
def spawn(
    function: Callable[[Gang], Coroutine[Any, Any, T]], n: int, **options: Any
) -> list[T]: ...
@overload
def spawn(function: Callable[[Gang], T], n: int, **options: Any) -> list[T]: ...
def spawn(function: Callable[[Gang], Any], n: int, **options: Any) -> list[Any]:
    """Runs `function(gang)` on `n` new processes, and returns their results in rank order.

    If a rank raises, this raises the first such error, with that rank's traceback in a note. The
    function, which may be a closure or `async`, and its results are pickled. `options` go to
    `Gang.from_env`.
    """
    if _is_loading:
        raise RuntimeError(
            "each rank imports the function's module, which calls spawn again: "
            'move that call under `if __name__ == "__main__"`'
        )
    if not 1 <= operator.index(n) <= _MOST_RANKS:
        raise ValueError(f"a gang has 1 to {_MOST_RANKS} ranks, not {n}")
    if not callable(function):
        raise TypeError(f"spawn takes a function of a gang, not {function!r}")
    with tempfile.TemporaryDirectory(prefix="rallier-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((sys.argv, _pickled(function), options)))
        status = _launch(n, folder)
        errors = [pickle.loads(file.read_bytes()) for file in folder.glob("*.error")]
        if errors:
            raise min(errors, key=lambda error: error[0])[1]
        files = [folder / f"{rank}.result" for rank in range(n)]
        missing = [rank for rank, file in enumerate(files) if not file.exists()]
        if missing or status:
            whose = f", and no result from the ranks {missing}" if missing else ""
            message = f"spawn: the job ended with status {status}{whose}"
            raise GangError(message, "Died", "spawn", missing if len(missing) == 1 else ())
        return [pickle.loads(file.read_bytes()) for file in files]


def _pickled(function: Callable[[Gang], Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, value: object) -> Any:
            # cloudpickle's own way drops the file's name, which a rank's traceback needs.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    module = inspect.getmodule(getattr(function, "func", function))
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        if module and module.__name__ not in registered and not _can_be_imported(module):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file := io.BytesIO()).dump(function)
        return file.getvalue()


def _can_be_imported(module: ModuleType) -> bool:
    """pytest's modules cannot: it may load them by path, and it rewrites their assertions."""
    if type(module.__loader__).__module__.startswith("_pytest"):
        return False
    package = module.__name__.partition(".")[0]
    return package != module.__name__ or bool(importlib.machinery.PathFinder.find_spec(package))


def _launch(n: int, folder: Path) -> int:
    python = [sys.executable, "-P"]
    rank = [*python, "-c", f"from {__name__} import _run_rank; _run_rank()", str(folder)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [*python, "-m", "rallier", "run", "-n", str(n), "--", *rank]
    with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL) as launcher:
        try:
            return launcher.wait()
        finally:
            launcher.terminate()
            launcher.wait()


def _run_rank() -> None:
    import cloudpickle

    global _is_loading
    folder, rank, gang = Path(sys.argv[1]), os.environ["RANK"], None

    def write(kind: str, data: bytes) -> None:
        # A rank may be killed at any time, and must not leave half a file.
        (folder / rank).write_bytes(data)
        (folder / rank).rename(folder / f"{rank}.{kind}")

    try:
        sys.argv, pickled, options = pickle.loads((folder / "job").read_bytes())
        _is_loading = True
        function = pickle.loads(pickled)
        _is_loading = False
        result = function(gang := Gang.from_env(**options))
        if inspect.iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        result = cloudpickle.dumps(result)
        # The function has dealt with a failure that it was told of.
        if not gang._native.failure():
            gang.close()
        write("result", result)
    except BaseException as error:  # noqa: BLE001 - pytest's own failures are no Exception
        write("error", cloudpickle.dumps((time.monotonic(), _portable(error, int(rank)))))
        if gang is not None:
            gang.abort(repr(error))
        sys.exit(1)


def _portable(error: BaseException, rank: int) -> BaseException:
    """`error`, or a stand-in for one that cannot be raised in the caller's process."""
    import cloudpickle

    note = f"On rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        portable = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # noqa: BLE001 - pickling runs the error's own code
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    if isinstance(error, SystemExit):
        portable = GangError(
            f"spawn: rank {rank} called exit({error.code!r})", "Left", "spawn", [rank]
        )
    portable.add_note(note)
    return portable
