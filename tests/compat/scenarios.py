"""The runs that golden traces are recorded from: made-up curves, and real toy training."""

import math
import random

NAN = math.nan


def falling(step):
    return 1 + 2 * math.exp(-step / 80)


def measured(slope, moved, paired=None):
    """Test results, with the slope and the paired gain as multiples of the rise."""

    def result(rise):
        far = moved if rise > 0.2 else 1.0
        facts = {"slope": slope * rise, "distance": far, "relative_distance": far / 10}
        pairs = {"can_pair": True, "paired_gain": paired * rise} if paired else {}
        return facts | pairs | {"reference_distance": 1.0}

    return result


def curve(steps, *, loss=None, noise=0.03, config=None, setup=None, **series):
    """A made-up run. Each series is a constant or a function of the step.

    `loss(step, healthy, run)` bends the healthy loss, and `run` holds the `lr` used and the number
    of `rollbacks` so far. `facts` are a step's, and `after` gives the observations that follow it.
    `tests(rise)` gives the result of a test.
    """
    loss = loss or (lambda step, healthy, run: healthy)
    series = {"lr": 0.1, "grad_norm": 1.0} | series
    return {
        "steps": steps,
        "loss": loss,
        "noise": noise,
        "config": config or {},
        "setup": {"snapshot": True} | (setup or {}),
        "facts": series.pop("facts", lambda step: {}),
        "after": series.pop("after", lambda step: []),
        "tests": series.pop("tests", measured(slope=2, moved=30)),
        "series": series,
    }


def nan_at(*steps):
    return lambda step, healthy, run: NAN if step in steps else healthy


def damaged_at(*steps):
    return lambda step: {"damaged": "a weight"} if step in steps else {}


def raised(height, first, last=math.inf):
    return lambda step, healthy, run: healthy + height * (first <= step <= last)


def validations(*values, name="val_loss", every=20):
    def after(step):
        due = step % every == 0 and step // every <= len(values)
        return [("eval", {name: values[step // every - 1]}, {})] if due else []

    return after


def events(table):
    return lambda step: [(kind, {}, facts) for kind, facts in table.get(step, [])]


def oom(rows):
    return "oom", {"rows": rows, "phase": "batch", "error": "out of memory"}


def flat(step, healthy, run):
    return 2.3 * healthy / falling(step)


def until_rolled_back(first, height, times=1):
    return lambda step, healthy, run: healthy + height * (step >= first and run.rollbacks < times)


def blows_up_above(rate, then=lambda step, healthy, run: healthy):
    def loss(step, healthy, run):
        return healthy * 3.0 ** min(step - 1, 12) if run.lr > rate else then(step, healthy, run)

    return loss


def climb(step, healthy, run):
    return healthy + max(0, step - 400) / 200 * (not run.rollbacks)


def dead_start(step, healthy, run):
    return healthy if run.rollbacks else {2: 500.0, 3: 40.0}.get(step) or flat(step, healthy, run)


def wild(seed, **config):
    """Every kind of trouble at random, with values that no arithmetic should trip over."""
    rng = random.Random(seed)
    odd = [NAN, math.inf, 0.0, -1.0, 1e30, 1e6]
    levels = [rng.choice([1.0, 1.0, 1.0, 2.0, 100.0]) for _ in range(9)]
    rates = [rng.choice([0.01, 0.1, 0.1, 10.0]) for _ in range(9)]

    def sometimes_odd(value):
        return rng.choice(odd) if rng.random() < 0.01 else value

    return curve(
        500,
        loss=lambda step, healthy, run: sometimes_odd(healthy * levels[step // 70]),
        grad_norm=lambda step: sometimes_odd(levels[step // 70]),
        lr=lambda step: rates[step // 90],
        facts=damaged_at(*rng.sample(range(1, 500), 2)),
        after=validations(*(falling(20 * i) * rng.uniform(0.9, 1.1) for i in range(25))),
        config=config,
    )


def on(when, do, **more):
    return {"when": when, "do": do, **more}


def only(*policies, **config):
    return {"defaults": False, "policies": list(policies), **config}


OVERFITS = validations(2.0, 1.4, 1.1, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6)
ALARM = {"metric": "alarm", "above": 0}
START = {"trainable": 900, "adaptive": True}
DIVERGENCE_ALONE = only(
    on("divergence", "alert", cooldown=2000, **{"if": {"lasting": False}}),
    on("divergence", ["rollback", {"scale_lr": {"factor": 0.5, "give_back": 20}}], trial=True),
)

CURVES = {
    "healthy": curve(600, after=validations(2.0, 1.5, 1.2, 1.1)),
    "healthy_warm_restarts": curve(
        900,
        lr=lambda step: 0.5 + 0.5 * math.cos(math.pi * (step % 400) / 400),
        loss=lambda step, healthy, run: healthy * (1 + run.lr),
    ),
    "nan_batches": curve(160, loss=nan_at(10, 60, 61, 62)),
    "nan_for_good": curve(400, loss=nan_at(*range(80, 401))),
    "nan_relapses": curve(700, facts=damaged_at(100, 140, 200, 290)),
    "nan_ladder_spent": curve(600, facts=damaged_at(*range(100, 600, 30))),
    "nan_without_snapshot": curve(20, facts=damaged_at(1), setup={"snapshot": False}),
    "nan_validation": curve(
        160, after=lambda s: [("eval", {"val_loss": NAN}, {"damaged": "w"})] * (s == 70)
    ),
    "spike_single": curve(430, loss=raised(1.5, 400, 400)),
    "spike_cured": curve(560, loss=until_rolled_back(400, 1.5)),
    "spike_of_the_data": curve(560, loss=raised(20, 400), tests=measured(0, 1)),
    "spike_unexplained": curve(560, loss=raised(1.0, 400), tests=measured(0.4, 1)),
    "spike_that_lasts": curve(560, loss=until_rolled_back(400, 1.5), tests=measured(2, 1)),
    "spike_confirmed": curve(560, loss=until_rolled_back(400, 1.5), tests=measured(2, 30, 1)),
    "spike_refuted": curve(560, loss=raised(1.5, 400), tests=measured(2, 30, -0.1)),
    "spike_mild_and_long": curve(700, loss=raised(0.33, 450)),
    "easy_stretch": curve(600, loss=lambda s, healthy, run: healthy * (1 - 0.7 * (400 <= s < 460))),
    "divergence_at_start": curve(200, loss=blows_up_above(0.05), lr=1.0, setup=START),
    "climb_without_noise": curve(650, loss=climb),
    "divergence_harder_task": curve(750, loss=climb, config=DIVERGENCE_ALONE),
    "divergence_with_gradients": curve(
        800, loss=climb, config=DIVERGENCE_ALONE, grad_norm=lambda step: 1 + max(0, step - 400) / 20
    ),
    "explosion_single": curve(180, grad_norm=lambda s: {100: 1e6, 110: 50.0}.get(s, 1.0)),
    "explosion_lasting": curve(
        330, loss=until_rolled_back(200, 3), grad_norm=lambda s: 1 + 99 * (200 <= s < 203)
    ),
    "explosion_accepted": curve(300, grad_norm=lambda step: 100.0 if step >= 200 else 1.0),
    "lr_jump": curve(
        620,
        lr=lambda s: 1e-3 * (1000 if 300 <= s < 520 else 1) * (0.1 if s >= 400 else 1),
        loss=lambda step, healthy, run: healthy * (50 if run.lr > 0.01 else 1),
    ),
    "stall_clip_bound": curve(400, loss=flat, config={"clip_norm": 1e-4}),
    "stall_never_learned": curve(260, loss=flat),
    "stall_frozen": curve(260, loss=flat, lr=0.0),
    "stall_overdriven": curve(300, loss=dead_start, grad_norm=20.0, setup=START),
    "stall_after_cut_undone": curve(600, loss=flat, facts=damaged_at(40)),
    "stall_after_cut_kept": curve(
        600,
        loss=lambda s, healthy, run: flat(s, healthy, run) * (0.6 if s > 150 > run.lr * 4e3 else 1),
        facts=damaged_at(40),
    ),
    "dead_overdriven": curve(
        200,
        loss=dead_start,
        grad_norm=20.0,
        dead_fraction=lambda step: 1.0 if step == 45 else None,
        facts=lambda step: {"sampled": True, "dead_layer": "relu"} if step == 45 else {},
        setup=START,
    ),
    "dead_later": curve(
        120,
        dead_fraction=lambda step: 0.95 if step == 100 else None,
        facts=lambda step: {"sampled": True, "dead_layer": "relu"} if step == 100 else {},
    ),
    "oscillation": curve(600, loss=lambda s, healthy, run: healthy + 0.6 * (s % 2) * (s > 400)),
    "vanishing": curve(200, loss=flat, grad_norm=lambda step: 0.9**step),
    "slow_convergence": curve(1050, loss=lambda s, healthy, run: 3 - s / 10_000),
    "long_warm_up": curve(300, lr=lambda step: step / 3000, setup={"total_steps": 300}),
    "slowdown": curve(260, step_time=lambda step: 0.1 if step < 150 else 0.5),
    "memory_growth": curve(
        200,
        host_memory=lambda step: 1e9 + 1e7 * step,
        facts=lambda step: {"sampled": True, "host_free": 1e10},
    ),
    "scale_collapse": curve(
        900, loss_scale=lambda step: 65536.0 if step % 200 < 150 else 2.0**-10, noise=0.0
    ),
    "overfitting": curve(240, after=OVERFITS),
    "out_of_memory": curve(120, after=events({10: [oom(32), oom(16)], 100: [oom(8), oom(1)]})),
    "hang_and_no_updates": curve(
        30,
        after=events(
            {
                10: [("hang", {"where": "data", "seconds": 301.0})],
                20: [("no_updates", {"batches": 200})],
            }
        ),
    ),
    "hang_restart": curve(
        30,
        after=events({20: [("hang", {"where": "collective", "seconds": 9.0})]}),
        config={"policies": on("hang", ["checkpoint", {"restart": 42}])},
    ),
    "failed_action": curve(
        60,
        loss=nan_at(20),
        after=events({20: [("failed", {"decision": 1, "error": "rollback failed"})]}),
        config={"policies": on("nan", ["diagnose", {"rollback": True}])},
    ),
    "dry_run_damage": curve(
        560,
        loss=raised(1.5, 400),
        facts=damaged_at(100, 140),
        config={"dry_run": True, "clip_norm": 1.0},
    ),
    "dry_run_overfitting": curve(240, after=OVERFITS, config={"dry_run": True}),
    "guards_limits_cooldowns": curve(
        80,
        loss=nan_at(2, 20, 25, 30, 50, 60),
        config=only(
            on("nan", {"alert": "early"}, **{"if": {"step": {"below": 5}}}),
            on("nan", "rollback", limit=2, cooldown=10),
            on("nan", {"scale_lr": 0.5}, limit=1),
        ),
    ),
    "guard_on_metric": curve(
        80,
        loss=nan_at(30, 50),
        after=validations(0.5, 0.95, name="val_accuracy"),
        config=only(on("nan", "stop", **{"if": {"metric": "val_accuracy", "at_least": 0.9}})),
    ),
    "limits_renew": curve(
        360,
        loss=nan_at(10, 150, 300, 350),
        config=only(on("nan", "skip_step", limit=1), renew_after=100),
    ),
    "bounds": curve(
        20,
        loss=nan_at(3, 6, 9, 12),
        config=only(
            on(
                "nan",
                [
                    {"scale_lr": {"factor": 0.1, "min": 0.004}},
                    {"scale_clip_norm": {"factor": 3, "max": 5}},
                ],
            ),
            clip_norm=1.0,
        ),
    ),
    "auto_clip": curve(
        60,
        loss=nan_at(30),
        grad_norm=lambda step: 1 + step % 3,
        config=only(on("nan", {"scale_clip_norm": 0.5}), clip_norm="auto"),
    ),
    "condition_regularises": curve(
        260,
        after=OVERFITS,
        config=only(
            on(
                {"metric": "val_loss", "above": 1.15, "after_step": 80, "patience": 2},
                [{"scale_dropout": {"factor": 2, "at_least": 0.1}}, {"scale_weight_decay": 10}],
                cooldown=40,
            )
        ),
    ),
    "condition_after_warm_up": curve(
        250,
        lr=lambda step: min(step, 100) / 1000,
        config=only(on({"metric": "perplexity", "above": 2, "after_warmup": True}, "alert")),
    ),
    "condition_verdicts": curve(
        700,
        alarm=lambda step: float(step in (300, 310, 400, 500, 600)),
        loss=lambda s, healthy, run: healthy + (500 <= s < 560) + (s >= 600) + 3 * (s > 600),
        config=only(on(ALARM | {"name": "alarm"}, "skip_step")),
    ),
    "raise_on_trial": curve(
        700,
        loss=lambda s, healthy, run: flat(s, healthy, run) * (0.7 if run.lr > 0.2 else 1),
        config=only(on("stall", {"scale_lr": {"factor": 3, "max": 0.5}}, trial=40, limit=3)),
    ),
    "best_without_stop": curve(
        260, after=OVERFITS, config=only(on("overfitting", ["restore_best", {"scale_lr": 0.5}]))
    ),
    "textbook_settings": curve(
        200,
        loss=lambda step, healthy, run: healthy * (2.5 if step == 3 else 1),
        grad_norm=lambda step: 101.0 if step == 50 else 90.0,
        config=only(
            on(["loss_spike", "gradient_explosion"], "skip_step"),
            detectors={"loss_spike": {"ratio": 2}, "gradient_explosion": {"above": 100}},
        ),
    ),
    **{f"wild_{seed}": wild(seed) for seed in range(4)},
    "wild_auto_clip": wild(4, clip_norm="auto"),
    "wild_dry_run": wild(5, dry_run=True),
}


def _nan_weight(model, group, step, x, y):
    if step in (70, 110):
        model[0].weight.data[0, 0] = NAN


def _scaled_weights(model):
    model[-1].weight.mul_(-3)


def _rate_leaps(model, group, step, x, y):
    group["lr"] = 10.0 if step >= 100 else 0.01


def _rate_creeps(model, group, step, x, y):
    group["lr"] = 0.01 * 1.15 ** min(max(step - 100, 0), 50)


def _outliers(model, group, step, x, y):
    return (1000 * x, y) if step % 45 == 0 else None


def _labels_change(model, group, step, x, y):
    return (x, (y + 1) % 3) if step >= 150 else None


# Each `fault(model, group, step, x, y)` runs before a step, and may return another batch.
# A `damage(model)` is done by update 149.
TRAINING = {
    "toy_healthy": {},
    "toy_nan_weight": {"fault": _nan_weight},
    "toy_scaled_weights": {"damage": _scaled_weights},
    "toy_rate_leaps": {"fault": _rate_leaps},
    "toy_rate_creeps": {"fault": _rate_creeps, "steps": 400},
    "toy_rate_too_high": {"lr": 30.0},
    "toy_outliers": {"fault": _outliers, "batch_norm": True},
    "toy_labels_change": {"fault": _labels_change},
    "toy_clip_too_low": {"optimizer": "SGD", "lr": 0.1, "config": {"clip_norm": 1e-4}},
    "toy_dry_run": {"fault": _rate_leaps, "config": {"dry_run": True}},
}
