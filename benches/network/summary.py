"""summary.py TIMES TRACES...: for `choice`, the time of each traced choice over the best one's."""

import json
import re
import sys
from pathlib import Path


def choices(traces: Path, operation: str) -> list[str]:
    """The algorithm of each size. Only the timed calls are on f32."""
    events = re.findall(r'\{[^{}]*"call":[^{}]*\}', min(traces.iterdir()).read_text())
    calls = {each["call"]: each["algorithm"] for each in map(json.loads, events)}
    return [name for call, name in calls.items() if call.startswith(operation) and "f32" in call]


def main() -> None:
    medians: dict[str, dict[int, dict[str, float]]] = {}
    for line in Path(sys.argv[1]).read_text().splitlines():
        operation, length, algorithm, time = line.split()
        medians.setdefault(operation, {}).setdefault(int(length), {})[algorithm] = float(time)
    print("bytes, with the variable, without it, and each algorithm's microseconds")
    every_ratio = []
    for operation, sizes in medians.items():
        print(operation)
        chosen = [choices(Path(folder), operation) for folder in sys.argv[2:]]
        for (size, times), *names in zip(sizes.items(), *chosen, strict=True):
            order = sorted(times, key=times.__getitem__)
            ratios = [times[name] / times[order[0]] for name in names]
            every_ratio.append(ratios)
            shown = (f"{ratio:5.2f} {name:18}" for ratio, name in zip(ratios, names, strict=True))
            print(f"{size:9}", *shown, *(f"{name}={times[name]:.0f}" for name in order))
    for title, column in zip(["with", "without"], zip(*every_ratio, strict=True), strict=True):
        near = sum(ratio <= 1.15 for ratio in column)
        print(f"{title}: {near} of {len(column)} within 15%, at worst {max(column):.2f}")


if __name__ == "__main__":
    main()
