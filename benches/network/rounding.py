"""The relative error (L2) of compressed sums of 32 MiB:

tests/network/on-hosts 4 1gbit python benches/network/rounding.py
"""

import numpy as np
import rallier

COUNT = 8 << 20


def main() -> None:
    with rallier.Gang.from_env() as gang:
        random = np.random.default_rng(gang.rank)
        everybody = list(range(gang.size))
        for name, values in [
            ("normal", random.standard_normal(COUNT)),
            ("Student's t, 3 degrees", random.standard_t(3, COUNT)),
            ("log-normal, signed", random.lognormal(0, 1, COUNT) * random.choice([-1, 1], COUNT)),
            ("Cauchy", random.standard_cauchy(COUNT)),
        ]:
            given = values.astype(np.float32)
            exact = given.astype(np.float64)
            gang.all_reduce(exact)
            for compression in "bf16", "int8":
                found, child = given.copy(), gang.create_gang(everybody, compression=compression)
                assert child is not None
                with child:
                    child.all_reduce(found)
                error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
                if gang.rank == 0:
                    print(f"{name:24} {compression} {error:.2%}")


if __name__ == "__main__":
    main()
