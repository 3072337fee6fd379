"""Draws a race: every runner's times, and Rallier's speed-ups."""

from matplotlib import rcParams
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
LINES = {
    "shared": ("Rallier, shared buffers", "#d55e00", "o-"),
    "rallier": ("Rallier, ordinary buffers", "#0072b2", "o-"),
    "openmpi": ("Open MPI", "#000000", "x:"),
    "openmpi-ucx": ("Open MPI over UCX", "#009e73", "x:"),
    "mpich": ("MPICH", "#cc79a7", "x:"),
}


def size_name(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size / 1024**unit:.3g} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def draw(
    file: str,
    title: str,
    sizes: list[int],
    times: dict[str, list[float]],
    gains: dict[str, list[float]],
) -> None:
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(f"{title}. The peers' buffers are ordinary.")
    left, right = figure.subplots(1, 2)
    for axes, rows in ((left, times), (right, gains)):
        for name, row in rows.items():
            label, colour, style = LINES.get(name, (name, None, "o-"))
            axes.plot(sizes, row, style, label=label, color=colour)
        axes.set_xscale("log")
        axes.set_xticks(sizes, map(size_name, sizes), rotation=30)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    left.set(yscale="log", ylabel="time (µs)")
    right.axhline(1, color="black", linestyle=":")
    right.set(ylabel="times as fast as the fastest peer", ylim=(0, None))
    figure.savefig(file, metadata={"Date": None})
