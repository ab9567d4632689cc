# The policies in force unless a config replaces them. A detector's policies form a ladder:
# the first whose `if` holds and whose `limit` is not spent acts.
policies:
  # A bad batch costs one update, as long as the weights are intact.
  - when: nan
    if: {streak: {at_least: 100}}
    do: [rollback, stop]
  - when: [nan, gradient_explosion]
    if: {lasting: false}
    do: skip_step
  - when: [loss_spike, divergence]
    if: {lasting: false}
    do: alert
    cooldown: 2000

  # Damage costs a rollback. These are trials: while older weights fare no better, the cause is
  # in the data and updates are skipped. If that goes on, the rollback and the cut are undone.
  - when: &damage [nan, gradient_explosion, divergence, loss_spike]
    if: {lr_jump: {at_least: 3}}
    do: [rollback, undo_lr_jump]
    limit: 5
    trial: true
  - when: [divergence, loss_spike]
    if: {learned: false, unprovoked: false}
    do: [rollback, scale_lr: 0.1]
    limit: 4
    trial: true
  - when: *damage
    if: {relapses: 0}
    do: [rollback, scale_lr: {factor: 0.5, give_back: 20}]
    trial: true
  - when: *damage
    if: {relapses: 1}
    do: [rollback, scale_lr: {factor: 0.3, give_back: 100}]
    trial: true
  - when: *damage
    do: [rollback, scale_lr: {factor: 0.3, to_proven: true}]
    limit: 6
    trial: true

  - when: stall
    if: {kind: clip_bound}
    do: [scale_clip_norm: {factor: 1000, max: grad_norm}]
    limit: 4
  # First updates that were far too large can leave a calm loss and a dead network.
  - when: stall
    if: {kind: overdriven}
    do: [rollback, scale_lr: 0.2]
    limit: 2
  - when: dead_neurons
    if: {overdriven: true}
    do: [rollback, scale_lr: 0.1]
    limit: 2
  # A run that needed a cut and still does not learn may need a deeper one.
  - when: [stall, oscillation]
    if: {relapses: {at_least: 1}, learned: false}
    do: [scale_lr: 0.3]
    limit: 2
    trial: 100

  - when: overfitting
    do: [restore_best, stop]
  - when: oom
    if: {can_split: true}
    do: halve_batch
  - when: scale_collapse
    do: reset_scaler
    limit: 3

  # No cure is safe for every run, so these only tell.
  - when: [stall, oscillation, gradient_vanishing, dead_neurons, scale_collapse]
    do: alert
    cooldown: 2000
    limit: 1
  # A mistake in the script is named once. Only its author can put it right.
  - when: [stale_gradients, untrained_parameters, wrong_mode, lost_updates, schedule_misuse,
           loss_misuse, scaler_misuse, repeated_data, replica_drift]
    do: alert
  - when: [slow_convergence, memory_growth, slowdown, no_updates, hang, oom]
    do: alert
