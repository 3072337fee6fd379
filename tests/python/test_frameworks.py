"""Frameworks that ask for Gloo themselves train to the same weights when Rallier takes its place."""

import os

import accelerate
import lightning
import pytest
import rallier
import torch
import torch.distributed as dist
from jobs import run
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

# They do not divide evenly into batches for two ranks.
TOKENS = torch.randint(50, (22, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2))


def with_trainer(model, folder):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=0.01,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)
    trainer.train()
    return trainer.evaluate()["eval_loss"]


def with_accelerate(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(ROWS, 2))
    for batch in batches:
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses += accelerator.gather(loss.detach()).tolist()
    return losses


def with_lightning(model, folder):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, default_root_dir=folder
    )
    trainer.fit(module, DataLoader(ROWS, 2))
    return trainer.callback_metrics["loss_epoch"]


@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_the_results_are_those_of_gloo(train, tmp_path):
    def body():
        os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="2")
        if name == "rallier":
            rallier.replace_gloo()
        losses = train(model := gpt(), tmp_path / name)
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert name in repr(backend).lower() and backend._get_sequence_number_for_group() > 5
        torch.save((losses, model.state_dict()), tmp_path / f"{name}{dist.get_rank()}")
        dist.barrier()

    for name in ("gloo", "rallier"):  # noqa: B007 - the body reads it
        run(body, 2)
    wanted = torch.load(tmp_path / "gloo0")
    assert not torch.allclose(wanted[1]["lm_head.weight"], gpt().lm_head.weight)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"rallier{rank}"), wanted)
