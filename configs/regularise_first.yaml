# Meets overfitting with more regularisation twice, and only then stops.
# It needs a model with dropout and an optimizer with weight decay.
detectors:
  overfitting: {monitor: val_loss, mode: min, patience: 3}

policies:
  - when: overfitting
    do: [restore_best, scale_dropout: 1.5, scale_weight_decay: 2]
    limit: 2
  - when: overfitting
    do: [restore_best, stop]
