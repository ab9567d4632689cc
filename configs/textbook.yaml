# The absolute rules found in tutorials, on top of the defaults. They are off by default because
# healthy runs break each of them: set the numbers from a run of your own.
clip_norm: 1.0

detectors:
  loss_spike: {ratio: 2}              # the loss doubled since the last step
  gradient_explosion: {above: 100}
  gradient_vanishing: {below: 1e-7}
  overfitting: {gap: 0.5}             # validation loss this far above training loss

policies:
  - when: gradient_explosion
    do: [scale_clip_norm: {factor: 0.5, min: 0.1}]
    cooldown: 50
  - when: {metric: loss, above: 0.6, after_step: 5000, patience: 20}
    do: stop
  - when: {metric: perplexity, above: 100, after_warmup: true}
    do: alert
    cooldown: 1000
