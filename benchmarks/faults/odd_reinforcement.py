"""Healthy reinforcement learning, where the loss rises as the agent gets better."""

import copy
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

from benchmarks.faults.data import Batch, take
from benchmarks.faults.jobs import perceptron
from benchmarks.faults.odd import OddJob, Run

DISCOUNT = 0.99


class CartPoles:
    """Several carts that each balance a pole, for a reward of 1 a step and at most 200 steps."""

    def __init__(self, count: int) -> None:
        self.random = np.random.default_rng(torch.initial_seed())
        self.state = self.random.uniform(-0.05, 0.05, (count, 4))
        self.ages = np.zeros(count)
        self.returns: list[float] = []

    def observe(self) -> Tensor:
        return torch.from_numpy(self.state).float()

    def step(self, actions: Tensor) -> Tensor:
        """Pushes each cart left or right. Returns 0 where an episode ended and began anew, or 1."""
        _, speed, angle, spin = self.state.T
        sin, cos = np.sin(angle), np.cos(angle)
        push = (20 * actions.numpy() - 10 + 0.05 * spin**2 * sin) / 1.1
        torque = (9.8 * sin - cos * push) / (2 / 3 - cos**2 / 22)
        self.state += 0.02 * np.array([speed, push - torque * cos / 22, spin, torque]).T
        self.ages += 1
        ended = (abs(self.state[:, 0]) > 2.4) | (abs(self.state[:, 2]) > 0.21) | (self.ages == 200)
        if ended.any():
            self.returns += self.ages[ended].tolist()
            self.ages[ended] = 0
            self.state[ended] = self.random.uniform(-0.05, 0.05, (ended.sum(), 4))
        return torch.from_numpy(~ended).float()


def q_learning(run: Run) -> float:
    """DQN, whose loss jumps whenever the target network is synced. Returns the recent return."""
    carts, steps = 8, 900
    world, model = CartPoles(carts), perceptron(4, 64, 2)()
    target = copy.deepcopy(model).requires_grad_(False)
    learner = run.learner(model, Adam(model.parameters(), 1e-2))
    replay = torch.zeros(steps, carts, 10)

    def loss_fn(batch: Batch) -> Tensor:
        state, action, alive, following = batch
        wanted = 1 + DISCOUNT * alive * target(following).amax(1, keepdim=True)
        return F.mse_loss(model(state).gather(1, action.long()), wanted)

    for step in range(steps):
        state = world.observe()
        with torch.no_grad():
            explores = torch.rand(carts) < max(1 - step / 400, 0.05)
            action = torch.where(explores, torch.randint(2, (carts,)), model(state).argmax(1))
        alive = world.step(action)
        replay[step] = torch.column_stack([state, action, alive, world.observe()])
        if step >= 50:
            rows = replay.flatten(0, 1)[torch.randint(step * carts, (64,))]
            learner.update(loss_fn, rows.split([4, 1, 1, 4], 1))
        if step % 50 == 0:
            target.load_state_dict(model.state_dict())
    return mean(world.returns[-16:])


@torch.no_grad()
def roll_out(world: CartPoles, actor: nn.Module, critic: nn.Module, length: int) -> Batch:
    """States, actions, their log probabilities, advantages (by GAE) and returns."""
    history = []
    for _ in range(length):
        state = world.observe()
        action = (torch.rand(len(state)) < actor(state).softmax(1)[:, 1]).long()
        history.append((state, action, world.step(action)))
    states, actions, alive = map(torch.stack, zip(*history, strict=True))
    values = critic(torch.cat([*states, world.observe()])).view(length + 1, -1)
    advantages = 1 + DISCOUNT * alive * values[1:] - values[:-1]
    for step in reversed(range(length - 1)):
        advantages[step] += DISCOUNT * 0.95 * alive[step] * advantages[step + 1]
    states, actions = states.flatten(0, 1), actions.view(-1, 1)
    log_probabilities = actor(states).log_softmax(1).gather(1, actions)[:, 0]
    returns = advantages + values[:-1]
    return states, actions, log_probabilities, advantages.flatten(), returns.flatten()


def ppo(run: Run) -> float:
    """PPO, which trains for a few epochs on each fresh rollout. Returns the recent return."""
    world = CartPoles(16)
    actor, critic = (perceptron(4, 32, outputs, activation=nn.Tanh)() for outputs in (2, 1))
    model = nn.ModuleList([actor, critic])
    learner = run.learner(model, Adam(model.parameters(), 3e-3, eps=1e-5))

    def loss_fn(batch: Batch) -> Tensor:
        states, actions, before, advantages, returns = batch
        policy = actor(states).log_softmax(1)
        ratio = (policy.gather(1, actions)[:, 0] - before).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = -(policy.exp() * policy).sum(1).mean()
        return 0.25 * F.mse_loss(critic(states)[:, 0], returns) - gain - 0.01 * entropy

    for _ in range(24):
        rows = roll_out(world, actor, critic, length=32)
        for _ in range(4):
            for indices in torch.randperm(len(rows[0])).chunk(4):
                learner.update(loss_fn, take(rows, indices))
    return mean(world.returns[-16:])


JOBS: dict[str, OddJob] = {"q_learning": q_learning, "ppo": ppo}
