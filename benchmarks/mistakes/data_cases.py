"""Scripts about loaders, workers and ranks: first the mistakes, then the sound look-alikes."""

import contextlib

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.mistakes.script import BATCH, NO_TRAINER, OWN_LOOPS, ROWS, TRAIN, Script, X, Y


class NoisyRows(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return X[index] + torch.tensor(self.rng.normal(0, 0.1, X.shape[1])).float(), Y[index]


class Stream(data.IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        worker = data.get_worker_info()
        rows = range(worker.id, ROWS, worker.num_workers) if self.sharded else range(ROWS)
        return (TRAIN[index] for index in rows)


class FirstBatchForEver(Script):
    detector, styles = "repeated_data", NO_TRAINER

    def make_loader(self):
        return DataLoader(TRAIN, BATCH)

    def batches(self):
        return (next(iter(self.loader)) for _ in range(len(self.loader)))


class SeededAgainEachEpoch(Script):
    detector, styles, shows_after = "repeated_data", NO_TRAINER, "epoch"

    def begin_epoch(self, epoch):
        self.model.train()
        torch.manual_seed(0)


class GeneratorCopiedToWorkers(Script):
    detector, epochs = "repeated_data", 1

    def make_loader(self):
        return DataLoader(NoisyRows(), BATCH, shuffle=True, num_workers=2)


class StreamNotSharded(Script):
    detector, epochs, sharded = "repeated_data", 1, False

    def make_loader(self):
        return DataLoader(Stream(self.sharded), BATCH, num_workers=2)


class SoundDdp(Script):
    styles, ranks, epochs = NO_TRAINER, 2, 4

    def make_model(self):
        return DistributedDataParallel(super().make_model())

    def make_loader(self):
        return DataLoader(TRAIN, BATCH, sampler=DistributedSampler(TRAIN))

    def begin_epoch(self, epoch):
        self.model.train()
        self.loader.sampler.set_epoch(epoch)


class NoSetEpoch(SoundDdp):
    detector, shows_after = "repeated_data", "epoch"
    begin_epoch = Script.begin_epoch


class NoDistributedSampler(SoundDdp):
    detector = "repeated_data"
    make_loader, begin_epoch = Script.make_loader, Script.begin_epoch


class DdpBypassed(SoundDdp):
    detector = "replica_drift"

    def loss(self, batch):
        return F.cross_entropy(self.model.module(batch[0]), batch[1])


class DdpUnwrappedAtFirstSave(SoundDdp):
    detector, shows_after = "replica_drift", "epoch"

    def validate(self):
        self.kept, self.model = self.model, getattr(self.model, "module", self.model)
        return super().validate()


class DdpBucketViews(SoundDdp):
    def make_model(self):
        return DistributedDataParallel(Script.make_model(self), gradient_as_bucket_view=True)


class DdpWithBatchNorm(SoundDdp):
    def make_model(self):
        model = Script.make_model(self)
        model.body.insert(1, torch.nn.BatchNorm1d(32))
        return DistributedDataParallel(model)


class LocalSgd(SoundDdp):
    styles, updates = ("plain",), 0

    def begin_epoch(self, epoch):
        super().begin_epoch(epoch)
        if not epoch:
            self.unsynced = contextlib.ExitStack()
            self.unsynced.enter_context(self.model.no_sync())

    def after_update(self):
        self.updates += 1
        for parameter in self.model.parameters() if self.updates % 8 == 0 else ():
            dist.all_reduce(parameter.data.div_(2))


class GradientsAveragedByHand(SoundDdp):
    styles, loss = OWN_LOOPS[:1], DdpBypassed.loss

    def step(self):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad.div_(2))
        super().step()


class TensorParallelInputs(Script):
    """Ranks that are not under DDP may share their inputs."""

    styles, ranks = ("plain",), 2


class ShardedStream(StreamNotSharded):
    detector, sharded = None, True


class WorkersSeededByInitFn(Script):
    epochs = 1

    @staticmethod
    def seed_worker(_):
        worker = data.get_worker_info()
        worker.dataset.rng = np.random.default_rng(worker.seed)

    def make_loader(self):
        return DataLoader(NoisyRows(), BATCH, num_workers=2, worker_init_fn=self.seed_worker)


class GeneratorOnlyForTheSplit(Script):
    epochs = 1

    class Rows(NoisyRows):
        def __init__(self):
            super().__init__()
            self.order = self.rng.permutation(ROWS)

        def __getitem__(self, index):
            return X[self.order[index]] + np.random.normal(0, 0.1), Y[self.order[index]]

    def make_loader(self):
        return DataLoader(self.Rows(), BATCH, num_workers=2)


class FullBatch(Script):
    epochs, styles = 30, ("plain", "pilot.step")

    def make_loader(self):
        return DataLoader(TRAIN, ROWS)


class TimeSeriesInOrder(Script):
    make_loader = FirstBatchForEver.make_loader


class PpoEpochs(Script):
    """Twenty updates on each rollout."""

    styles = NO_TRAINER

    def batches(self):
        rollouts = [TRAIN[torch.randint(ROWS, (64,))] for _ in range(2)]
        return [rollout for rollout in rollouts for _ in range(20)]
