"""Fine-tunes distilgpt2 with DDP. The backend's name is the only thing that knows of Rallier.

    pip install transformers
    rallier run -n 2 -- python finetune_distilgpt2.py rallier
    rallier run -n 2 -- python finetune_distilgpt2.py gloo      # prints the same losses
    rallier run -n 2 --replace-gloo -- python finetune_distilgpt2.py gloo

The text is Python's own help, which comes with the interpreter.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("backend", nargs="?", default="rallier")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    text = "\n".join(" ".join(topics[name].split()) for name in sorted(topics))[:100_000]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    rows = ids[0].unfold(0, TOKENS, TOKENS)
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    for step in range(arguments.steps):
        batch = rows[(step * size + rank) % len(rows)][None]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step:3}  loss {total.item() / size:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
