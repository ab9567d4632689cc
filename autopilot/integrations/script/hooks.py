"""The patches by which `autopilot run` sees a script's optimizers, trainers and metrics.

Each library is patched once the script has imported it. A script may set OMP_NUM_THREADS or
CUDA_VISIBLE_DEVICES before it imports torch, and many of its processes never train. So this
module loads nothing of weight, and each hook imports what it needs.
"""

import atexit
import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autopilot._torch import patching
from autopilot._torch.foreign_optimizers import foreign_reason
from autopilot._torch.patching import Patch, around
from autopilot._torch.post_import import when_imported
from autopilot.attempts import Job
from autopilot.integrations.script.process import join_job, notices, settings
from autopilot.loop import exit_status

if TYPE_CHECKING:
    from autopilot.integrations.script.optimizer_watch import OptimizerWatch

_PASSES_WITHOUT_OPTIMIZER = 100  # then the script is taken to update its weights by hand
_NO_VALIDATIONS = "the validations that the script logs there go unseen"
_NO_SAVES = "a script that resumes from such a file starts a new run, without the earlier cuts"
_NO_CALLBACK = "that trainer gets no callback"


def install() -> None:
    """Called by `startup/sitecustomize.py`, before the script runs."""
    exit_status.watch_process()  # before the script can run `from sys import exit`
    atexit.register(notices().at_exit)
    if job := Job.current():
        join_job(job)
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "torch": _hook_torch,
        "torch.distributed.checkpoint": partial(_hook_saves, ["save", "async_save"]),
        "safetensors.torch": partial(_hook_saves, ["save_file"]),
        "multiprocessing.pool": _hook_pool,
        "lightning.pytorch.trainer.trainer": partial(_hook_trainer, "lightning", "fit"),
        "pytorch_lightning.trainer.trainer": partial(_hook_trainer, "lightning", "fit"),
        "transformers.trainer": partial(_hook_trainer, "transformers", "train"),
        "deepspeed.runtime.engine": _hook_deepspeed,
        "keras": _hook_keras,
        "fastai.optimizer": _hook_fastai,
        "mlflow.tracking.client": _hook_mlflow,
        "wandb.sdk.wandb_run": _hook_wandb,
        "torch.utils.tensorboard.writer": _hook_tensorboard,
        "tensorboardX.writer": _hook_tensorboard,
    }
    for name, hook in hooks.items():
        when_imported(name, partial(_run_guarded, name, hook))


def _run_guarded(name: str, hook: Callable[[ModuleType], None], module: ModuleType) -> None:
    with notices().guarded(f"hooking {name}"):
        hook(module)


# torch. Only these few patches come with its import; the rest waits for the first optimizer.


def _hook_torch(torch: ModuleType) -> None:
    patching.BUILD_OPTIMIZER(_announcing).apply()
    patching.UNPICKLE_OPTIMIZER(_announcing).apply()
    _COUNT_BACKWARD.apply()
    patching.BINARY_CROSS_ENTROPY(_passing_nan_on).apply()
    _hook_saves(["save"], torch)
    # pickle finds a function by its module, as when it is the target of another process.
    Patch(torch.serialization, "save", lambda _: torch.save, None).apply()
    if torch.distributed.is_available():
        patching.DESTROY_PROCESS_GROUP(_closing_runs_first).apply()


def _current_watch() -> "OptimizerWatch | None":
    """The process's watch, once the script has built an optimizer."""
    return _start_watch() if _start_watch.cache_info().currsize else None


@cache
def _start_watch() -> "OptimizerWatch | None":
    """Loads the rest of autopilot and hooks the updates. It is None where that has failed."""
    _COUNT_BACKWARD.revert()
    with notices().guarded("loading autopilot"):
        import torch
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        from autopilot.integrations.script.optimizer_watch import OptimizerWatch

        watch = OptimizerWatch()

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            watch.before_update(optimizer)

        # torch runs an optimizer's own hooks after the global ones, so those that a new run
        # registers from here already take part in this update.
        register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
        patching.SCALER_STEP(partial(_opening_run, watch)).apply()
        return watch
    return None


def _announcing(build: Callable[..., None]) -> Callable[..., None]:
    from torch.compiler import is_compiling

    @wraps(build)
    def build_and_announce(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if not is_compiling() and (watch := _start_watch()):
            with notices().guarded("watching an optimizer"):
                watch.expect(self)

    return build_and_announce


def _opening_run(watch: "OptimizerWatch", original: Callable[..., Any]) -> Callable[..., Any]:
    """Opens the run in the scaler's `step`, which after an overflow never calls the optimizer."""
    from torch.compiler import is_compiling

    @wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and self.is_enabled() and watch.before_update(optimizer, self):
            return self.step(optimizer, *args, **kwargs)  # now the new run's hook
        return original(self, optimizer, *args, **kwargs)

    return step


def _closing_runs_first(destroy: Callable[..., None]) -> Callable[..., None]:
    """Closes the runs while the ranks are still connected, so that they can judge a validation."""
    import torch.distributed as dist

    @wraps(destroy)
    def destroy_process_group(group: Any = None) -> None:
        if group in (None, dist.group.WORLD) and (watch := _current_watch()):
            watch.close(sys.exception())
        destroy(group)

    return destroy_process_group


def _counting_passes(backward: Callable[..., None]) -> Callable[..., None]:
    from torch.compiler import is_compiling

    passes = 0

    @wraps(backward)
    def count_and_run(*args: Any, **kwargs: Any) -> None:
        nonlocal passes
        if not is_compiling():
            passes += 1
            if passes == _PASSES_WITHOUT_OPTIMIZER and _current_watch() is None:
                cause = f"it has run {passes} backward passes with no torch.optim.Optimizer"
                notices().unprotected("the script", cause)
        backward(*args, **kwargs)

    return count_and_run


_COUNT_BACKWARD = patching.COUNT_BACKWARD(_counting_passes)


def _passing_nan_on(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `binary_cross_entropy` return NaN for a NaN, as other losses do.

    It raises instead, which ends a VAE or a GAN before any update that could be skipped or rolled
    back. On a GPU it is a device-side assertion, which nothing can catch. Only a call that has
    failed is looked at, so a healthy one runs the same operations.
    """

    @wraps(loss)
    def binary_cross_entropy(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return loss(input, target, *args, **kwargs)
        except RuntimeError:
            watch = _current_watch()
            can_rescue = watch is not None and watch.can_rescue and input.is_cpu
            if not (can_rescue and (input.isnan().any() or target.isnan().any())):
                raise
        # This raises again for any other fault, such as a value above 1.
        return loss(input.nan_to_num(0.5), target.nan_to_num(0.5), *args, **kwargs) * math.nan

    vars(binary_cross_entropy)["__prepare_scriptable__"] = lambda: loss  # for TorchScript
    return binary_cross_entropy


# The script's own checkpoints


def _hook_saves(functions: list[str], module: ModuleType) -> None:
    for name in functions:
        Patch(module, name, _noting_save, _NO_SAVES, protects=False).apply()


def _noting_save(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def note_and_save(*args: Any, **kwargs: Any) -> Any:
        is_ours = str(sys._getframe(1).f_globals.get("__name__")).startswith("autopilot.")
        if not is_ours and (watch := _current_watch()):
            with notices().guarded("noting the script's checkpoint"):
                watch.script_saves([args, kwargs])
        try:
            return save(*args, **kwargs)
        except BaseException as error:
            assert error.__traceback__ is not None
            error.__traceback__ = error.__traceback__.tb_next  # hides this frame
            raise

    return note_and_save


# DeepSpeed


def _hook_deepspeed(module: ModuleType) -> None:
    """Its optimizer steps too late for a run to open, when the gradients have been used up."""
    loses = "DeepSpeed trains unprotected"
    engine = module.DeepSpeedEngine
    Patch(engine, "__init__", _announcing_engine, loses).apply()
    Patch(engine, "backward", partial(_opening_on_engine, "backward"), loses).apply()
    Patch(engine, "step", partial(_opening_on_engine, "step"), loses).apply()


def _announcing_engine(build: Callable[..., None]) -> Callable[..., None]:
    @wraps(build)
    def build_and_announce(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if watch := _current_watch():
            watch.expect_engine(self)

    return build_and_announce


def _opening_on_engine(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def open_and_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (watch := _current_watch()) and watch.before_engine_call(self):
            return getattr(self, name)(*args, **kwargs)  # now with the new run's hooks
        return original(self, *args, **kwargs)

    return open_and_call


# Libraries with optimizers of their own, which can only be named.


def _hook_keras(keras: ModuleType) -> None:
    def weights(optimizer: Any, grads: Any, trainable_variables: Any = None) -> list[Any]:
        return [variable.value for variable in trainable_variables or ()]

    Patch(keras.optimizers.Optimizer, "apply", partial(_naming, "Keras", weights), None).apply()


def _hook_fastai(module: ModuleType) -> None:
    def weights(optimizer: Any, closure: Any = None) -> list[Any]:
        return [parameter for group in optimizer.param_lists for parameter in group]

    Patch(module.Optimizer, "step", partial(_naming, "fastai", weights), None).apply()


def _naming(
    library: str, weights_in: Callable[..., list[Any]], update: Callable[..., Any]
) -> Callable[..., Any]:
    """`weights_in` is given the arguments of `update`."""
    named: weakref.WeakSet[Any] = weakref.WeakSet()

    @wraps(update)
    def name_and_update(self: Any, *args: Any, **kwargs: Any) -> Any:
        with notices().guarded(f"watching {library}"):
            if self not in named:
                named.add(self)
                _COUNT_BACKWARD.revert()
                notices().unprotected(library, str(foreign_reason(self)))
            if watch := _current_watch():
                watch.foreign_update(self, library, partial(weights_in, self, *args, **kwargs))
        return update(self, *args, **kwargs)

    return name_and_update


# multiprocessing.Pool


def _hook_pool(pool: ModuleType) -> None:
    """Leaving `with Pool()` kills the workers, so their exit hooks would come too late."""
    loses = "the runs of a Pool's workers may get no end record"
    Patch(pool, "worker", _ending_runs_with_tasks, loses, protects=False).apply()


def _ending_runs_with_tasks(worker: Callable[..., None]) -> Callable[..., None]:
    @wraps(worker)
    def work(tasks: Any, results: Any, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # not so in a ThreadPool
            Patch(results, "put", around(_end_runs_and_put)).apply()
        worker(tasks, results, *args, **kwargs)

    return work


def _end_runs_and_put(put: Callable[[Any], None], result: Any) -> None:
    _, _, (succeeded, value) = result
    if watch := _current_watch():
        watch.end_task(None if succeeded else getattr(value, "exc", value))
    put(result)


# Trainers. Each gets the callback for the length of one training, unless the script has added it.


def _hook_trainer(library: str, method: str, module: ModuleType) -> None:
    Patch(module.Trainer, method, partial(_with_callback, library), _NO_CALLBACK).apply()


def _with_callback(library: str, train: Callable[..., Any]) -> Callable[..., Any]:
    import inspect

    @wraps(train)
    def train_with_callback(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as added:
            with notices().guarded("adding autopilot's callback"):
                if watch := _start_watch():
                    module = import_module(f"autopilot.integrations.{library}")
                    config, run_dir = watch.launch.config, settings().run_dir
                    callback = module.LaunchedCallback(config, run_dir, _opening_fit)
                    added.enter_context(callback.added_to(self))
            if job := Job.current():
                with notices().guarded("looking for a checkpoint to go on from"):
                    call = inspect.signature(train).bind(self, *args, **kwargs)
                    added.enter_context(_resuming(library, job, self, call.arguments))
                    args, kwargs = call.args[1:], call.kwargs
            return train(self, *args, **kwargs)

    return train_with_callback


def _resuming(library: str, job: Job, trainer: Any, arguments: dict[str, Any]) -> Any:
    from autopilot.config.loading import load_config
    from autopilot.integrations.restarts.checkpoints import FitCheckpoints

    config = load_config(settings().config, strict=False)
    checkpoints = FitCheckpoints(job, config.checkpoint, notices().guarded)
    module = import_module(f"autopilot.integrations.restarts.{library}")
    return module.resuming(trainer, checkpoints, arguments)


@contextlib.contextmanager
def _opening_fit(callback: Any, trainer_name: str, optimizers: Sequence[Any]) -> Iterator[None]:
    """Surrounds the event in which a callback opens its fit. An error there becomes one line."""
    from autopilot.integrations.script.runs import ProtectedRun

    watch, run = _start_watch(), None
    assert watch is not None
    try:
        yield
        run = ProtectedRun(callback.fit.pilot, watch.launch.trackers, callback.fit.close)
    except Exception as error:
        if callback.fit is not None:
            callback.fit.close(error)
        notices().unprotected(trainer_name, error)
    for optimizer in optimizers:
        watch.assign(optimizer, run)


# Trackers. The script's call runs first and unchanged, and then its arguments are read.


def _hook_mlflow(module: ModuleType) -> None:
    """`mlflow.log_metric` and `log_metrics` go through the client, as the trainers' loggers do."""
    one = _reading(lambda given: {given["key"]: given["value"]})
    batch = _reading(lambda given: {m.key: m.value for m in given.get("metrics") or ()})
    Patch(module.MlflowClient, "log_metric", one, _NO_VALIDATIONS).apply()
    Patch(module.MlflowClient, "log_batch", batch, _NO_VALIDATIONS).apply()
    if (job := Job.current()) and job.attempt:
        from autopilot.integrations.restarts.tracker_runs import keep_first_parameters

        keep_first_parameters(module.MlflowClient)


def _hook_wandb(module: ModuleType) -> None:
    Patch(module.Run, "log", _reading(lambda given: given["data"]), _NO_VALIDATIONS).apply()


def _hook_tensorboard(module: ModuleType) -> None:
    one = _reading(lambda given: {given["tag"]: given["scalar_value"]})
    several = _reading(lambda given: {given["main_tag"]: given["tag_scalar_dict"]})
    Patch(module.SummaryWriter, "add_scalar", one, _NO_VALIDATIONS).apply()
    Patch(module.SummaryWriter, "add_scalars", several, _NO_VALIDATIONS).apply()


def _reading(metrics_in: Callable[[Mapping[str, Any]], Mapping[Any, Any]]) -> Callable[[Any], Any]:
    """The wrapper for a logging method. `metrics_in` is given a call's arguments by name."""
    import inspect

    def wrapper(log: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(log)

        @wraps(log)
        def log_and_observe(*args: Any, **kwargs: Any) -> Any:
            result = log(*args, **kwargs)
            if watch := _current_watch():
                with notices().guarded("reading the script's metrics"):
                    given = signature.bind(*args, **kwargs).arguments
                    metrics = metrics_in(given)
                    if metrics and not str(next(iter(metrics))).startswith("autopilot/"):
                        watch.script_logged(metrics, _mlflow_run(given))
            return result

        return log_and_observe

    return wrapper


def _mlflow_run(given: Mapping[str, Any]) -> tuple[str | None, str] | None:
    """The run that a call of MLflow's client logs to, which need not be the active one."""
    return (given["self"].tracking_uri, given["run_id"]) if "run_id" in given else None
