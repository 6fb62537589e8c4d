"""The kinds of outcomes, which say how a draw's plate may be reduced.

An estimator states one as its `outcome_kind`. Saved draws hold these strings, so they must stay.
"""

ENUMERATED = "enumerated"  # every outcome, weighted by its probability
PATHWISE = "pathwise"  # reparameterised samples, equally weighted
PATH_ONLY = "path_only"  # the same, but their log-probabilities lack the score
WEIGHTED = "weighted"  # samples with any other plain weights
SUBSET = "subset"  # chosen outcomes, some of which may have weight 0
CORRECTED = "corrected"  # samples whose weights include a baseline or a pairing
IMPORTANCE = "importance"  # independent, detached samples for an importance-weighted bound

KINDS = (ENUMERATED, PATHWISE, PATH_ONLY, WEIGHTED, SUBSET, CORRECTED, IMPORTANCE)
