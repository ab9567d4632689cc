# The policies in force unless a config replaces them. A detector's policies form a ladder:
# the first whose `if` holds and whose `limit` is not spent acts.
policies:
  # A bad batch costs one update, as long as the weights are intact.
  - {when: nan, if: {outlasted: true}, do: stop}
  - {when: nan, if: {streak: 50, lasting: false, data_at_fault: false}, do: rollback, limit: 2}
  - {when: nan, if: {lasting: false}, do: skip_step}
  - {when: gradient_explosion, if: {absurd: true}, do: skip_step}

  # Damage is `lasting`: the state is not finite, or a test has blamed the weights. Roll back, and
  # lower the rate unless the cause is bad data or memory (`unprovoked`) or a `mistake` in the loop.
  - when: &damage [nan, gradient_explosion, divergence, loss_spike]
    if: {lasting: true, unprovoked: true}
    do: rollback
    limit: 20
  - {when: *damage, if: {lasting: true, mistake: true}, do: rollback, limit: 2}
  - when: *damage
    if: {lasting: true, mistake: false, relapses: {below: 10}}
    do: [rollback, scale_lr: auto]
  - {when: *damage, if: {lasting: true}, do: [rollback, stop]}

  # Where the loop's rate has already wrecked the run, a cut that was too small is carried on.
  - {when: learning_rate, if: {kind: too_high, relapses: {at_least: 1}}, do: tune_lr, limit: 2}

  # A clip may be tight on purpose, so raising it is a trial.
  - when: stall
    if: {kind: clip_bound}
    do: [scale_clip_norm: {factor: 1.0e+12, max: grad_norm}]
    trial: 100
    cooldown: 2000
    limit: 1
  - when: oom
    if: {can_split: true}
    do: halve_batch
  # Whatever is not mended here is raised, as the loader would have.
  - {when: data_error, if: {kind: passing}, do: retry}
  - {when: data_error, if: {times: {at_most: 3}, handled: false}, do: replace_workers}
  - when: data_error
    if: {can_leave_out: true, handled: false, share: {at_most: 0.01}}
    do: leave_out
  - when: data_error
    if: {can_leave_out: true, handled: false, share: {above: 0.01}}
    do: {alert: "more than 1% of the data is bad, so this sample is not left out"}
  - {when: data_error, do: alert}
  - when: scale_collapse
    do: reset_scaler
    limit: 3

  # No cure is safe for every run, so these only tell.
  - when: [gradient_explosion, divergence, loss_spike]
    if: {cause: unknown}
    do: alert
    cooldown: 2000
  - when: overfitting
    if: {improved: true}
    do: {alert: "to stop early on the best weights, set `defaults: bold`"}
    cooldown: 2000
    limit: 1
  - {when: overfitting, if: {improved: false}, do: alert, cooldown: 2000, limit: 1}
  - when: [learning_rate, stall, oscillation, gradient_vanishing, dead_neurons, scale_collapse]
    do: alert
    cooldown: 2000
    limit: 1
  # A mistake in the script is named once. Only its author can put it right.
  - when: [stale_gradients, untrained_parameters, wrong_mode, lost_updates, schedule_misuse,
           loss_misuse, scaler_misuse, repeated_data, replica_drift, input_leak, data_misuse,
           weights_not_loaded, collapse]
    do: alert
  - when: [slow_convergence, memory_growth, slowdown, no_updates, hang, oom]
    do: alert
