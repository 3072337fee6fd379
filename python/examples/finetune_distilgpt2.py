"""Fine-tunes distilgpt2 with DDP. The backend's name is all that has to know of Rallier.

    pip install transformers
    rallier run -n 2 -- python finetune_distilgpt2.py rallier
    rallier run -n 2 -- python finetune_distilgpt2.py gloo      # prints the same losses
    rallier run -n 2 --replace-gloo -- python finetune_distilgpt2.py gloo

Between hosts, `--compression bf16` or `int8` shrinks the gradients. Gloo gets PyTorch's bf16 hook.

The text is Python's own help, which comes with the interpreter.
"""

import argparse
import statistics
import sys
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("backend", nargs="?", default="rallier")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--compression", choices=["bf16", "int8"])
    arguments = parser.parse_args()

    options = None
    if arguments.compression and arguments.backend == "rallier":
        import rallier

        options = rallier.Options(compression=arguments.compression)
    elif arguments.compression == "int8":
        parser.error("only the backend rallier has int8")
    dist.init_process_group(arguments.backend, pg_options=options)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    text = "\n".join(" ".join(topics[name].split()) for name in sorted(topics))[:100_000]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    rows = ids[0].unfold(0, TOKENS, TOKENS)
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).train())
    if arguments.compression and options is None:
        # Registering the hook itself is refused without NCCL, though Gloo sums bf16 too.
        model.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    times = []
    for step in range(arguments.steps):
        start = time.perf_counter()
        batch = rows[(step * size + rank) % len(rows)][None]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        times.append(time.perf_counter() - start)
        if rank == 0:
            print(f"step {step:3}  loss {total.item() / size:.4f}")
    if rank == 0 and times:
        print(f"a step takes {statistics.median(times):.2f} s", file=sys.stderr)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
