"""Constants calibrated by simulation. The calibration script in tests/validation evaluates other values."""

# The shape test is conservative unless the true curve is flat, so its level is this multiple of --alpha.
SHAPE_ALPHA_FACTOR = 1.3
# Selection bias makes a marginally significant peak appear sharper than it is. The cutoff of its profile intervals is
# multiplied by 1 + SELECTION_CORRECTION / (the peak's log-likelihood improvement).
SELECTION_CORRECTION = 4.0
# The SD of item effects in logits, used when there are too few pairs to estimate it. The test is conservative, so its
# type I error rate stays under 10% up to a true SD of 0.3.
DEFAULT_ITEM_SD = 0.28
# The log-likelihood gain that a boundary needs to enter the cohort model, and to widen its intervals.
MIN_ENTRY_GAIN, MIN_WIDENING_GAIN = 8.0, 2.0
# The variance of a listener's weight in the cohort model's bootstrap. With the standard value of 1, the priors and the
# truncated EM make the intervals 15% too narrow.
WEIGHT_VARIANCE = 1.5
# The gain in the pooled curve's log-likelihood that makes a further peak a candidate for the cohort model.
MIN_CANDIDATE_GAIN = 2.0
# The minimum mean prominence over both sides of a boundary that the pooled curve does not show.
MIN_PROMINENCE = 0.15
# Above this observed gain, a replicate is searched only if one window of its positions alone reaches this fraction of
# the gain.
SCREENING_MIN_GAIN, SCREENING_GAIN_FRACTION = 5.0, 0.6
