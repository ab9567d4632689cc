# For a rate that may be far too low: raise it tenfold, watch, and undo it if that did not help.
policies:
  - when: [stall, slow_convergence]
    if: {lr: {above: 0}}          # nothing times ten is nothing
    do: [scale_lr: {factor: 10, max: 1.0}]
    trial: 100                    # weights, optimizer and rate all go back unless the loss fell
    limit: 3
  - when: [stall, slow_convergence]
    do: alert
    cooldown: 2000
