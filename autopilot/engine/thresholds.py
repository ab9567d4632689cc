"""The numbers by which damage is suspected, tested and answered. docs/judgement.md explains them.

What a user can tune is in each detector's `Settings` instead. The run's *gain* is how far its loss
has come down, or the loss itself if that is larger.
"""

# The trigger
MEMORY = 30  # values in the running level and noise of a curve
ALARM = 5.0  # standard deviations by which values must, between them, exceed that level
LEAST_SHARE = 0.04  # of the gain: a smaller rise is not worth a test
OPENING_STEPS = 40  # a loss that these have not halved is tested against the first weights
ABSURD = 100.0  # times the largest gradient: one such update ruins SGD's weights or Adam's moments
NEVER_MEANT = 1000.0  # the same; below it, a gradient that keeps coming is a rare class's

# The test
EXPLAINED = 0.25  # of a rise: a snapshot that is this much better shows that the weights got worse
PAIRED_BATCHES = 4  # on which the estimate is checked, where there is a loss function
FAR = 5.0  # times the usual distance; the onsets of healthy rises stay below about 3
FAR_AFTER_SHIFT = 40.0  # the same, where new data has set off long updates
BLOW_UP = 5.0  # times a serious rise, on a single batch
USUAL_TRAVEL = 0.4  # of the weights' size in 20 updates, until the run's own pace is known
RATE_ROSE = 3.0  # times the highest rate that has worked: that explains damage
DIED = 0.25  # of the gradient's norm at a lower loss; harder data makes it larger, not smaller
MOVING_AFTER = 2  # changes of the data, after which the objective counts as a moving one
RESTART_SHARE = 0.75  # of the gain, which a warm restart may undo

# The back-off
RELAPSE_STEPS = 300  # a fault this soon after a rollback is the same one; a brief cut has ended
BRIEF_CUTS = 2  # in a row, before one is made for good: two faults can meet by chance
BRIEF_CUT = 0.5
BRIEF_STEPS = 20
LASTING_CUT = 0.3
FIRST_CUT = 0.1  # where the first updates did the damage; more, the further they went
DEEPEST_CUT = 0.03  # such a rate is usually 10 to 100 times too high
