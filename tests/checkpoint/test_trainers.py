"""The real Accelerate and Lightning. They keep global state, so their process is not reused."""

from contextlib import closing
from functools import partial

import torch

from mc_modules import checkpoint

from ..ranks import Ranks
from .towers import IDS, Tower, adam, assert_resumes, combined, spread


def accelerated(seed, is_sharded=False):
    from accelerate import Accelerator

    model = Tower(600 + 300 * seed, seed=seed)
    if not is_sharded:
        return Accelerator(cpu=True).prepare(model, adam(model.parameters()))
    return (model := spread(model)), Accelerator(cpu=True).prepare(combined(model))


def in_fabric(seed):
    from lightning import Fabric

    net = Tower(600 + 300 * seed, seed=seed)
    return Fabric(accelerator="cpu", devices=1).setup(net, adam(net.parameters()))


def fit_in_lightning(folder, resumes, wrap):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = wrap(Tower(600 + 300 * resumes, seed=resumes)), []

        def configure_optimizers(self):
            return adam(p for n, p in self.net.named_parameters() if "_tables" not in n)

        def on_train_start(self):
            if resumes:
                checkpoint.load(folder, self, self.optimizers())

        def training_step(self, step):
            self.losses.append(loss := self.net(IDS[step % 7 :: 3]))
            return loss

        def on_train_batch_end(self, outputs, step, index):
            if step == 5:
                checkpoint.save(folder, self, self.optimizers())

    trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
    trainer.fit(module := Module(), [*range(6 * resumes, 12)])
    return torch.stack(module.losses[-6:])


def resume_under_each(folder):
    for build in (accelerated, partial(accelerated, is_sharded=True), in_fabric):
        assert_resumes(folder, build)
    for wrap in (lambda net: net, spread):
        assert torch.equal(*(fit_in_lightning(folder, resumes, wrap) for resumes in (0, 1)))


def test_a_job_resumes_exactly_in_a_larger_table_under_each_trainer(tmp_path):
    with closing(Ranks()) as ranks:
        ranks(1, resume_under_each, tmp_path)
